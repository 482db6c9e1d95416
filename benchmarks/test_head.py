"""What trainers ask of a head beyond a mean loss, each against the products that it needs."""

from typing import Any

import pytest
import torch
from harness.head_formulas import DETAILS, logprobs_formula, loss_formula
from harness.head_peers import head_peers
from harness.heads import MOST_GIBIBYTES, Head, Shape, logprobs, loss, measure
from harness.report import Race, Row

every_shape = pytest.mark.parametrize("shape", [(8192, 4096, 128256), (8192, 896, 151936)], ids=str)


def measure_logprobs(
    race: Race, head: Head, note: str, products: int, peers: list[str], most: float
) -> Row:
    needs = ["indices"] * (head.target.ndim > 1)
    functions = {"fusedops": logprobs, **head_peers(peers, "logprobs", needs)}
    steps = {name: head.step(each, products) for name, each in functions.items()}
    steps["floor"] = head.products(products)
    reference = head.reference(logprobs_formula, products)
    return measure(race, head.name("linear_token_logprobs", note), steps, reference, most)


@every_shape
@pytest.mark.parametrize(
    ("note", "products", "most", "gibibytes"),
    [
        ("no gradient", 1, 1.02, 1 / 16),
        ("frozen head", 2, 1.05, MOST_GIBIBYTES),
        ("trained head", 3, 1.25, MOST_GIBIBYTES),
    ],
)
def test_logprobs(
    race: Race,
    shape: Shape,
    note: str,
    products: int,
    most: float,
    gibibytes: float,
    peers: list[str],
) -> None:
    measure_logprobs(race, Head(shape), note, products, peers, most).aim_at_memory(gibibytes)


@pytest.mark.parametrize("shape", [(4096, 4096, 128256), (3072, 896, 151936)], ids=str)
def test_logprobs_that_the_workspace_holds(race: Race, shape: Shape) -> None:
    measure_logprobs(race, Head(shape), "trained head", 3, [], 1.05)


@every_shape
def test_several_indices(race: Race, shape: Shape, peers: list[str]) -> None:
    """Backward makes the logits again, so the target is 1.05 times four products."""
    row = measure_logprobs(race, Head(shape, indices=8), "8 indices", 3, peers, 1.40)
    row.aim_at_memory(MOST_GIBIBYTES)


@every_shape
@pytest.mark.parametrize(
    ("note", "options", "most"),
    [
        ("half ignored", {}, 1.10),
        ("softcap", {"softcap": 30.0}, 1.08),
        ("softcap and smoothing", {"softcap": 30.0, "label_smoothing": 0.1}, 1.11),
        ("in 256 MiB", {"max_workspace_bytes": 256 << 20}, 1.20),
    ],
)
def test_loss(
    race: Race, shape: Shape, note: str, options: dict[str, Any], most: float, peers: list[str]
) -> None:
    head = counted = Head(shape)
    if note == "half ignored":
        head.target[torch.arange(shape[0], device="cuda") % 512 < 256] = -100
        counted = Head((shape[0] // 2, *shape[1:]))
    functions = {"fusedops": loss, **head_peers(peers, "loss", options)}
    steps = {name: head.step(each, **options) for name, each in functions.items()}
    steps["floor"] = counted.products(3)
    of_values = {name: each for name, each in options.items() if name != "max_workspace_bytes"}
    reference = head.reference(loss_formula, **of_values)
    measure(race, head.name("linear_cross_entropy", note), steps, reference, most)


@every_shape
@pytest.mark.parametrize(
    "option",
    [
        "bias",
        "trained bias",
        "label_smoothing",
        "weight",
        "z_loss",
        "token_weight",
        "learned scale",
        "details",
    ],
)
def test_loss_option(race: Race, shape: Shape, option: str) -> None:
    """The floor here is the same call without the option."""
    head = Head(shape)
    bias = torch.randn(shape[2], dtype=torch.bfloat16, device="cuda")
    options = {
        "bias": {"linear_bias": bias},
        "trained bias": {"linear_bias": bias.clone().requires_grad_()},
        "label_smoothing": {"label_smoothing": 0.1},
        "weight": {"weight": torch.rand(shape[2], device="cuda")},
        "z_loss": {"z_loss": 1e-4},
        "token_weight": {"token_weight": torch.randn(shape[0], device="cuda") + 0.5},
        "learned scale": {"scale": torch.tensor(1.5, device="cuda", requires_grad=True)},
        "details": {"details": tuple(DETAILS)},
    }[option]
    steps = {"fusedops": head.step(loss, **options), "floor": head.step(loss)}
    reference = head.reference(loss_formula, **options)
    measure(race, head.name("linear_cross_entropy", option), steps, reference, 1.03)


@every_shape
@pytest.mark.parametrize("option", ["entropy", "details"])
def test_logprobs_option(race: Race, shape: Shape, option: str) -> None:
    """The floor here is the same call without the option."""
    head = Head(shape)
    details = ("argmax", "mean_logit", "log_sum_sq_probs")
    options = {"entropy": True} if option == "entropy" else {"details": details}
    steps = {"fusedops": head.step(logprobs, **options), "floor": head.step(logprobs)}
    reference = head.reference(logprobs_formula, **options)
    measure(race, head.name("linear_token_logprobs", option), steps, reference, 1.03)
