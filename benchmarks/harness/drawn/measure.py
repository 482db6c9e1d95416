"""Checks a draw against its reference, then times it against its floor."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..timing import Call, device_time, host_medians, replay_median
from .cases import Case, Form, case_of
from .draws import Draw

# The reference is fp32, and its own error counts too.
REFERENCE_ERROR = 2e-5
# A 16-bit softmax's gradient comes from its rounded result, and the terms may cancel.
GRADIENT_ROUNDINGS = 8
LOSS_SCALE = 1024  # or a mean's gradient would underflow fp16, and there be nothing to check


@dataclass
class Outcome:
    case: str
    kinds: dict[str, list[str]]
    fault: str | None = None  # what was wrong, or what was raised
    floor_us: float | None = None
    # Times over the floor.
    fusedops: float | None = None
    pytorch: float | None = None


@dataclass
class Bench:
    device: str
    # For our call and then any peers', given whether those wait for the device.
    clock: Callable[[Sequence[Call], bool], list[float]]
    bytes_a_microsecond: float


def replay_medians(calls: Sequence[Call], peers_wait: bool) -> list[float]:
    """A graph can't capture a call that waits."""
    peers = (
        device_time(each, 1) if peers_wait else replay_median(each, 1, 1) for each in calls[1:]
    )
    return [replay_median(calls[0]), *peers]


def pytorch_waits(draw: Draw) -> bool:
    """For a smoothed mean, it selects the weights of the targets that count."""
    return {"weight", "label_smoothing"} <= set(draw.options)


def bench_on(device: str, least_bytes: float) -> Bench:
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one can't be captured
    # On the CPU a draw's size, so that the copy lies in the same cache.
    elements = 1 << 28 if device == "cuda" else int(1.5 * least_bytes) // 4
    source = torch.randn(elements, device=device)
    # A graph would hand copy_ to a slower engine.
    copy = partial(torch.neg, source, out=torch.empty_like(source))
    if device == "cuda":
        return Bench(device, replay_medians, 2 * source.nbytes / replay_median(copy, 10, 5))
    speed = 2 * source.nbytes / host_medians([copy], 25)[0]
    return Bench(device, lambda calls, _: host_medians(calls), speed)


def excess(got: Tensor, want: Tensor, is_gradient: bool, dtype: torch.dtype) -> Tensor:
    """The largest error over its bound, which is relative to the element and to the typical one."""
    if got.shape != want.shape:
        raise ValueError(f"the shape is {tuple(got.shape)}: expected {tuple(want.shape)}")
    kind = torch.finfo(dtype)
    roundings = GRADIENT_ROUNDINGS if is_gradient else 1
    relative = roundings * (kind.eps + REFERENCE_ERROR)
    bound = want.abs().nan_to_num_(posinf=0)
    typical = torch.linalg.vector_norm(bound) / bound.numel() ** 0.5
    least = roundings * kind.smallest_normal * max(kind.eps, REFERENCE_ERROR)
    bound.mul_(relative).add_(typical * (relative if is_gradient else REFERENCE_ERROR) + least)
    return (want - got).masked_fill_(want == got, 0).abs_().div_(bound).max()


def fault_in(case: Case, got: Sequence[Tensor], upstream: Sequence[Tensor]) -> str | None:
    """`got` has the results, and then the gradients if there is an upstream one."""
    leaves = [each.detach().float().requires_grad_(bool(upstream)) for each in case.leaves]
    want = list(case.reference(*leaves))
    names = [f"result {number}" for number in range(len(want))]
    # A gradient is no more accurate than the narrowest array that it comes from.
    narrowest = min((each.dtype for each in got), key=lambda dtype: dtype.itemsize)
    dtypes = [each.dtype for each in got[: len(want)]]
    if upstream:
        want += torch.autograd.grad(want, leaves, [each.float() for each in upstream])
        names += [f"gradient {number}" for number in range(len(leaves))]
        dtypes += [narrowest] * len(leaves)
    del leaves
    with torch.no_grad():
        excesses = [
            excess(ours, theirs, name.startswith("gradient"), dtype)
            for name, ours, theirs, dtype in zip(names, got, want, dtypes, strict=True)
        ]
    for name, times in zip(names, torch.stack(excesses).tolist(), strict=True):
        if not times <= 1:
            return f"{name} is off by {times:.3g} times its tolerance"
    return None


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(each.nbytes for each in tensors)


def least_bytes(draw: Draw, case: Case, results: Sequence[Tensor]) -> int:
    """Each operand read once and each result written once, in each pass."""
    operands, written = bytes_of(case.leaves + case.constants), bytes_of(results)
    saved = written if draw.operator.endswith("softmax") else operands
    return operands + written + draw.backward * (saved + written + bytes_of(case.leaves))


def call_of(form: Form, leaves: list[Tensor], upstream: Sequence[Tensor]) -> Call:
    if upstream:
        return lambda: torch.autograd.grad(form(*leaves), leaves, upstream)
    return lambda: form(*leaves)


def fill(outcome: Outcome, draw: Draw, bench: Bench, with_peers: bool) -> None:
    case = case_of(draw, bench.device)
    got, upstream = list(case.ours(*case.leaves)), []
    floor = least_bytes(draw, case, got) / bench.bytes_a_microsecond
    if draw.backward:
        upstream = [
            torch.randn_like(each) if each.ndim else (torch.rand_like(each) + 1) * LOSS_SCALE
            for each in got
        ]
        got += torch.autograd.grad(got, case.leaves, upstream)
    outcome.fault, outcome.floor_us = fault_in(case, got, upstream), floor
    del got
    forms = [case.ours, case.pytorch] if with_peers else [case.ours]
    times = bench.clock(
        [call_of(form, case.leaves, upstream) for form in forms], pytorch_waits(draw)
    )
    outcome.fusedops = times[0] / floor
    outcome.pytorch = times[1] / floor if with_peers else None


def measure(draw: Draw, bench: Bench, with_peers: bool) -> Outcome:
    kinds = {
        "operator": [draw.operator],
        "passes": ["both" if draw.backward else "forward"],
        "layout": [draw.layout],
        "option": draw.option_names() or ["none"],
        "dtype": [draw.dtype_name()],
    }
    outcome = Outcome(str(draw), kinds)
    try:
        fill(outcome, draw, bench, with_peers)
    except Exception as error:  # one draw's failure must not cost the others their figures
        outcome.fault = f"{type(error).__name__}: {error}".splitlines()[0]
    return outcome
