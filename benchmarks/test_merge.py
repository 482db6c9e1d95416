"""merge_attention, beside the formula in PyTorch and FlashInfer's kernel."""

from functools import partial

import pytest
import torch
from harness.checks import step_of, widened
from harness.drawn import formulas
from harness.drawn.measure import bytes_of
from harness.peers import named, peers_of
from harness.report import Race
from harness.timing import batches_of, copy_bandwidth, wall_time
from torch import Tensor

import fusedops

Shape = tuple[int, ...]
HEADLINE = [(2, 32768, 32, 128), (8, 8192, 32, 128)]


def parts_of(shape: Shape) -> tuple[Tensor, Tensor]:
    outputs = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    return outputs, torch.randn(shape[:-1], device="cuda")


def name_of(shape: Shape, note: str = "") -> str:
    return f"merge_attention {'x'.join(map(str, shape))} bf16 {note}".strip()


@pytest.mark.parametrize("layout", ["", "FlashInfer's layout"])
@pytest.mark.parametrize("shape", HEADLINE, ids=str)
def test_headline(race: Race, shape: Shape, layout: str, peers: list[str]) -> None:
    """FlashInfer has the parts within each token, and its LSEs in base 2."""
    shape = (shape[1], shape[0], *shape[2:]) if layout else shape
    parts, options = parts_of(shape), {"dim": 1, "base": 2.0} if layout else {}
    formula = partial(formulas.merge, **options)
    others = {"FlashInfer": named("flashinfer.merge_states")} if layout else {}
    functions = peers_of(peers, formula, others)
    functions["fusedops"] = partial(fusedops.merge_attention, **options)
    steps = {name: partial(each, *parts) for name, each in functions.items()}
    row = race(name_of(shape, layout), steps, formula(*widened(parts)))
    row.aim_at_floor(bytes_of([*parts, *steps["fusedops"]()]), copy_bandwidth(), 1.10)
    row.aim_at_peers(1.03)


@pytest.mark.parametrize("form", ["stacked", "lists", "both"])
@pytest.mark.parametrize(
    "shape", [(2, 32769, 33, 128), (3, 32769, 31, 96), (9, 8191, 33, 136)], ids=str
)
def test_neighbour(race: Race, shape: Shape, form: str) -> None:
    parts = parts_of(shape)
    upstream = list(map(torch.randn_like, fusedops.merge_attention(*parts)))
    moved = bytes_of([*parts, *upstream])
    if form == "both":
        step = step_of(fusedops.merge_attention, parts, upstream=upstream)
        reference = step_of(formulas.merge, widened(parts), upstream=widened(upstream))()
        moved = 2 * moved + bytes_of(parts)
    else:
        step = partial(fusedops.merge_attention, *(map(list, parts) if form == "lists" else parts))
        reference = formulas.merge(*widened(parts))
    row = race(name_of(shape, form), {"fusedops": step}, reference)
    row.aim_at_floor(moved, copy_bandwidth(), 1.10)


def test_in_place(race: Race) -> None:
    outputs, lses = parts_of(HEADLINE[0])
    reference, state = formulas.merge(outputs.float(), lses), (outputs[0].float(), lses[0])
    step = partial(fusedops.merge_attention, [state[0], outputs[1]], [state[1], lses[1]], out=state)
    row = race(name_of(HEADLINE[0], "into fp32, in place"), {"fusedops": step}, reference)
    row.aim_at_floor(bytes_of([*state, *state, outputs[1], lses[1]]), copy_bandwidth(), 1.10)


def test_small(race: Race) -> None:
    shape = (16, 64, 32, 128)
    parts = parts_of(shape)
    functions = {"fusedops": fusedops.merge_attention, "PyTorch": formulas.merge}
    steps = {name: partial(each, *parts) for name, each in functions.items()}
    reference = formulas.merge(*widened(parts))
    row = race(name_of(shape, "small"), steps, reference, batches_of(wall_time))
    row.aim("PyTorch", row.peers["PyTorch"], 1 / 8)
