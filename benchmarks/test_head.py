"""What trainers ask of a head beyond a mean loss, each against the products that it needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from harness.heads import MOST_GIBIBYTES, Head, Shape, Step, measure
from harness.peers import compiled
from harness.report import Row
from torch import Tensor
from torch.nn import functional

import fusedops

Race = Callable[..., Row]
every_shape = pytest.mark.parametrize("shape", [(8192, 4096, 128256), (8192, 896, 151936)], ids=str)


def logprobs(input: Tensor, weight: Tensor, index: Tensor, **options: Any) -> Tensor:
    return fusedops.linear_token_logprobs(input, weight, index, **options).logprobs


def formula(input: Tensor, weight: Tensor, index: Tensor) -> Tensor:
    logits = functional.linear(input, weight).float()
    return -functional.cross_entropy(logits, index, reduction="none")


def logprobs_step(head: Head, function: Callable[..., Tensor], products: int) -> Step:
    """One product gives no gradient, two the input's, and three the weight's too."""
    operands = [head.input.detach(), head.weight.detach()]
    leaves = [each.requires_grad_() for each in operands[: products - 1]]
    upstream = torch.randn(len(head.target), generator=torch.manual_seed(0)).cuda()
    if not leaves:
        return lambda: [function(*operands, head.target)]
    return lambda: torch.autograd.grad(function(*operands, head.target), leaves, upstream)


def assert_agree(ours: Step, theirs: Step) -> None:
    for found, wanted in zip(ours(), theirs(), strict=True):
        assert torch.dist(found.float(), wanted.float()) < 0.01 * wanted.float().norm()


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
    pytestconfig: pytest.Config,
) -> None:
    head = Head(shape)
    steps = {"fusedops": logprobs_step(head, logprobs, products), "floor": head.products(products)}
    assert_agree(steps["fusedops"], logprobs_step(head, formula, products))
    if not pytestconfig.getoption("--no-peers"):
        steps["compile"] = logprobs_step(head, compiled(formula), products)
    measure(race, head.name("linear_token_logprobs", note), steps, most).aim_at_memory(gibibytes)


@pytest.mark.parametrize("shape", [(4096, 4096, 128256), (3072, 896, 151936)], ids=str)
def test_logprobs_that_the_workspace_holds(race: Race, shape: Shape) -> None:
    head = Head(shape)
    steps = {"fusedops": logprobs_step(head, logprobs, 3), "floor": head.products(3)}
    assert_agree(steps["fusedops"], logprobs_step(head, formula, 3))
    measure(race, head.name("linear_token_logprobs", "trained head"), steps, 1.05)


def loss_formula(input: Tensor, weight: Tensor, target: Tensor, softcap: float = 0) -> Tensor:
    logits = functional.linear(input, weight).float()
    return functional.cross_entropy(
        softcap * (logits / softcap).tanh() if softcap else logits, target
    )


@every_shape
@pytest.mark.parametrize(
    ("note", "options", "most"),
    [
        ("half ignored", {}, 1.10),
        ("softcap", {"softcap": 30.0}, 1.08),
        ("in 256 MiB", {"max_workspace_bytes": 256 << 20}, 1.20),
    ],
)
def test_loss(race: Race, shape: Shape, note: str, options: dict[str, Any], most: float) -> None:
    head = counted = Head(shape)
    if note == "half ignored":
        head.target[torch.arange(shape[0], device="cuda") % 512 < 256] = -100
        counted = Head((shape[0] // 2, *shape[1:]))
    ours = head.step(partial(fusedops.linear_cross_entropy, **options))
    assert_agree(ours, head.step(partial(loss_formula, softcap=options.get("softcap", 0))))
    steps = {"fusedops": ours, "floor": counted.products(3)}
    measure(race, head.name("linear_cross_entropy", note), steps, most)


@every_shape
@pytest.mark.parametrize(
    "option", ["bias", "trained bias", "label_smoothing", "weight", "z_loss", "entropy"]
)
def test_option(race: Race, shape: Shape, option: str) -> None:
    """The floor here is the same call without the option."""
    head = Head(shape)
    bias = torch.randn(shape[2], dtype=torch.bfloat16, device="cuda")
    options = {
        "bias": {"linear_bias": bias},
        "trained bias": {"linear_bias": bias.clone().requires_grad_()},
        "label_smoothing": {"label_smoothing": 0.1},
        "weight": {"weight": torch.rand(shape[2], device="cuda")},
        "z_loss": {"z_loss": 1e-4},
        "entropy": {"entropy": True},
    }[option]
    function = logprobs if option == "entropy" else fusedops.linear_cross_entropy
    steps = {"fusedops": head.step(partial(function, **options)), "floor": head.step(function)}
    name = "linear_token_logprobs" if option == "entropy" else "linear_cross_entropy"
    measure(race, head.name(name, option), steps, 1.03)
