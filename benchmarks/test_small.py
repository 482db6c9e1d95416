"""Calls that the host bounds: through the public function, with a fresh result each time."""

import timeit
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from harness.checks import MOST_FP32_ERROR
from harness.drawn import formulas
from harness.report import Race, Row
from harness.timing import Call, batches_of, graph_clock, wall_time
from torch.nn import functional as F

import fusedops as fo

RANKS = (4, 10, 32)
TOKENS, CLASSES = 64, 1000


class Case(NamedTuple):
    """Both take the operands. They are raced both ways if any of those is trained."""

    ours: Callable[[Any], Any]
    theirs: Callable[[Any], Any]
    most: float  # our time over theirs
    trained: tuple[str, ...] = ()


def _picked(logits: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).gather(1, index[:, None])


def _forward_and_both(name: str, case: Case, *trained: str) -> dict[str, Case]:
    return {name: case, f"{name} both": case._replace(most=1.0, trained=trained or ("x",))}


CASES = {
    "softmax both": Case(lambda o: fo.softmax(o.x, -1), lambda o: o.x.softmax(-1), 1.0, ("x",)),
    "log_softmax both": Case(
        lambda o: fo.log_softmax(o.x, -1), lambda o: o.x.log_softmax(-1), 1.0, ("x",)
    ),
    **_forward_and_both(
        "softmax scale",
        Case(lambda o: fo.softmax(o.x, -1, scale=0.5), lambda o: (o.x * 0.5).softmax(-1), 0.7),
    ),
    "softmax mask": Case(
        lambda o: fo.softmax(o.x, -1, mask=o.kept),
        lambda o: o.x.masked_fill(o.dropped, -1e9).softmax(-1),
        0.7,
    ),
    "logsumexp bias": Case(
        lambda o: fo.logsumexp(o.x, -1, bias=o.bias), lambda o: (o.x + o.bias).logsumexp(-1), 0.7
    ),
    **_forward_and_both(
        "logsumexp dims keepdim",
        Case(lambda o: fo.logsumexp(o.x, (0, 1), True), lambda o: o.x.logsumexp((0, 1), True), 0.7),
    ),
    **_forward_and_both(
        "cross_entropy",
        Case(lambda o: fo.cross_entropy(o.x, o.y), lambda o: F.cross_entropy(o.x, o.y), 1.0),
    ),
    **_forward_and_both(
        "cross_entropy weight smoothing",
        Case(
            lambda o: fo.cross_entropy(o.x, o.y, o.weight, label_smoothing=0.1),
            lambda o: F.cross_entropy(o.x, o.y, o.weight, label_smoothing=0.1),
            1.0,
        ),
    ),
    **_forward_and_both(
        "cross_entropy with probabilities",
        Case(lambda o: fo.cross_entropy(o.x, o.p), lambda o: F.cross_entropy(o.x, o.p), 1.0),
    ),
    **_forward_and_both(
        "token_logprobs",
        Case(lambda o: fo.token_logprobs(o.x, o.y).logprobs, lambda o: _picked(o.x, o.y), 0.8),
    ),
    **_forward_and_both(
        "merge_attention",
        Case(
            lambda o: fo.merge_attention(o.parts, o.lses)[0],
            lambda o: formulas.merge(o.parts, o.lses)[0],
            0.7,
        ),
        "parts",
        "lses",
    ),
    **_forward_and_both(
        "linear_cross_entropy",
        Case(
            lambda o: fo.linear_cross_entropy(o.x, o.head, o.y),
            lambda o: F.cross_entropy(F.linear(o.x, o.head), o.y),
            1.0,
        ),
    ),
    "linear_cross_entropy trained both": Case(
        lambda o: fo.linear_cross_entropy(o.x, o.head, o.y, linear_bias=o.bias),
        lambda o: F.cross_entropy(F.linear(o.x, o.head, o.bias), o.y),
        1.0,
        ("x", "head", "bias"),
    ),
    **_forward_and_both(
        "linear_token_logprobs",
        Case(
            lambda o: fo.linear_token_logprobs(o.x, o.head, o.y).logprobs,
            lambda o: _picked(F.linear(o.x, o.head), o.y),
            1.0,
        ),
    ),
}


def calls_of(case: Case, device: str = "cuda") -> dict[str, Call]:
    randn = partial(torch.randn, device=device)
    o = SimpleNamespace(x=randn(TOKENS, CLASSES), y=torch.randint(CLASSES, (TOKENS,)).to(device))
    o.kept, o.dropped, o.bias, o.weight = o.x > -1, o.x <= -1, randn(CLASSES), randn(CLASSES).exp()
    o.p = randn(TOKENS, CLASSES).softmax(1)
    o.head = randn(CLASSES, CLASSES) / CLASSES**0.5
    o.parts, o.lses = randn(4, TOKENS, 128), randn(4, TOKENS)
    leaves = [getattr(o, name).requires_grad_() for name in case.trained]
    expected = case.theirs(o)
    torch.testing.assert_close(case.ours(o).view_as(expected), expected, rtol=1e-4, atol=1e-5)
    if not leaves:
        return {"fusedops": partial(case.ours, o), "PyTorch": partial(case.theirs, o)}
    pull = torch.randn_like(expected)

    def both_ways(function: Callable[[Any], Any]) -> Callable[[], Any]:
        upstream = pull.view_as(function(o))
        return lambda: torch.autograd.grad(function(o), leaves, upstream)

    return {"fusedops": both_ways(case.ours), "PyTorch": both_ways(case.theirs)}


def against_pytorch(race: Race, name: str, calls: dict[str, Call], clock_of: Any) -> Row:
    return race(name, calls, calls["PyTorch"](), clock_of, MOST_FP32_ERROR)


@pytest.mark.parametrize("name", CASES)
def test_against_eager(race: Race, name: str) -> None:
    case, name = CASES[name], f"{name} {TOKENS}x{CLASSES} fp32"
    row = against_pytorch(race, name, calls_of(case), batches_of(wall_time, 500))
    row.aim("PyTorch", row.peers["PyTorch"], case.most)


@pytest.mark.parametrize("name", ["logsumexp", "softmax"])
def test_call(race: Race, name: str) -> None:
    """The floor here is torch.neg."""
    x = torch.randn(RANKS, device="cuda")
    ours, theirs = getattr(fo, name), getattr(torch, name)
    calls = {
        "fusedops": lambda: ours(x, 0),
        "PyTorch": lambda: theirs(x, 0),
        "floor": lambda: torch.neg(x),
    }
    row = against_pytorch(race, f"{name} 4x10x32 dim 0 fp32", calls, batches_of(wall_time))
    row.aim("floor", row.floor, 1.05)


def test_in_a_graph(race: Race) -> None:
    x = torch.randn(RANKS, device="cuda")
    calls = {"fusedops": lambda: fo.logsumexp(x, 0), "PyTorch": lambda: torch.logsumexp(x, 0)}
    row = against_pytorch(race, "logsumexp 4x10x32 dim 0 fp32 in a graph", calls, graph_clock)
    row.aim("PyTorch", row.peers["PyTorch"], 0.1)


def test_forward_and_backward(race: Race) -> None:
    x = torch.randn(RANKS, device="cuda", requires_grad=True)
    upstream = torch.randn(RANKS[1:], device="cuda")
    calls: dict[str, Call] = {
        "fusedops": lambda: torch.autograd.grad(fo.logsumexp(x, 0), x, upstream),
        "PyTorch": lambda: torch.autograd.grad(torch.logsumexp(x, 0), x, upstream),
    }
    name = "logsumexp 4x10x32 dim 0 fp32 both"
    row = against_pytorch(race, name, calls, batches_of(wall_time, 1000))
    row.aim("PyTorch", row.peers["PyTorch"], 1 / 1.5)


def _logsumexp_in_numpy(x: Any) -> Any:
    most = x.max(0)
    return np.log(np.exp(x - most).sum(0)) + most


def _softmax_in_numpy(x: Any) -> Any:
    terms = np.exp(x - x.max(0))
    return terms / terms.sum(0)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("ours", "formula"),
    [(fo.logsumexp, _logsumexp_in_numpy), (fo.softmax, _softmax_in_numpy)],
    ids=["logsumexp", "softmax"],
)
def test_numpy(race: Race, ours: Any, formula: Callable[[Any], Any]) -> None:
    x = np.random.default_rng(0).standard_normal(RANKS, dtype=np.float32)

    def clock(call: Callable[[], Any]) -> Callable[[], float]:
        return lambda: timeit.timeit(call, number=2000) * 1e6 / 2000

    calls = {"fusedops": lambda: ours(x, 0), "NumPy": lambda: formula(x)}
    name = f"{ours.__name__} 4x10x32 dim 0 fp32 in NumPy"
    row = race(name, calls, formula(x.astype(float)), clock, 1e-6)
    row.aim("NumPy", row.peers["NumPy"], 0.5)
