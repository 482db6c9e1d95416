"""The linear forms in bf16, forward and backward, against their matrix products alone."""

import pytest
import torch
from harness.head_formulas import loss_formula
from harness.head_peers import head_peers
from harness.heads import MOST_GIBIBYTES, Head, Shape, loss, measure
from harness.report import Race, Row

OVER_FLOOR = {
    (16384, 4096, 128256): 1.02,
    (8192, 2304, 256000): 1.03,
    (16384, 896, 151936): 1.03,
    (32768, 768, 50304): 1.03,
    (32768, 768, 50257): 1.05,
    (12000, 2560, 200019): 1.05,
}


def measure_mean(race: Race, shape: Shape, peers: list[str], most: float) -> Row:
    head = Head(shape)
    functions = {"fusedops": loss, **head_peers(peers, "loss")}
    steps = {name: head.step(each) for name, each in functions.items()}
    steps["floor"] = head.products(3)
    name = head.name("linear_cross_entropy")
    return measure(race, name, steps, head.reference(loss_formula), most)


@pytest.mark.parametrize("shape", OVER_FLOOR, ids=str)
def test_mean(race: Race, shape: Shape, peers: list[str]) -> None:
    measure_mean(race, shape, peers, OVER_FLOOR[shape]).aim_at_memory(MOST_GIBIBYTES)


@pytest.mark.parametrize("shape", [(16383, 4096, 128257), (16385, 904, 151937)], ids=str)
def test_odd_neighbour(race: Race, shape: Shape) -> None:
    measure_mean(race, shape, [], 1.05)


@pytest.mark.parametrize("shape", list(OVER_FLOOR)[2:4], ids=str)
def test_ten_times_the_tokens(race: Race, shape: Shape) -> None:
    """No card holds these logits, so the floor and the reference take a tenth at a time."""
    head, tenth = Head((10 * shape[0], *shape[1:])), Head(shape)
    products, parts = tenth.products(3), []
    steps = {"fusedops": head.step(loss), "floor": lambda: [products()[0] for _ in range(10)]}
    tenth.weight = head.weight
    for tenth.input, tenth.target in zip(head.input.chunk(10), head.target.chunk(10), strict=True):
        parts.append([each / 10 for each in tenth.reference(loss_formula)])
    losses, of_input, of_weight = zip(*parts, strict=True)
    reference = [sum(losses), torch.cat(of_input), sum(of_weight)]
    row = measure(race, head.name("linear_cross_entropy"), steps, reference, OVER_FLOOR[shape])
    row.aim_at_memory(MOST_GIBIBYTES)
