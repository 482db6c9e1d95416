"""`out=` for tensors: every check comes before any write."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.arguments import Shape, check_shape

from .tensors import needs_gradient

# A dim's stride in bytes, and its last index.
_Steps = list[tuple[int, int]]
_LONGEST_SEARCH = 1 << 16


def prepare(outs: Sequence[tuple[str, Tensor, Shape]], inputs: Sequence[Tensor]) -> None:
    """Each has its name and its result's shape, which one with no elements takes, as in PyTorch."""
    empty, is_tracked = [], needs_gradient(inputs)
    for name, out, shape in outs:
        if is_tracked or (out.requires_grad and torch.is_grad_enabled()):
            raise RuntimeError(
                "out is given, but an argument requires grad: expected no out=, or torch.no_grad()"
            )
        if out.shape != shape:
            if out.numel() != 0:
                check_shape(name, out.shape, shape)
            empty.append((out, shape))
    for out, shape in empty:
        out.resize_(shape)


def _is_frozen(out: Tensor) -> bool:
    return out.is_inference() and not torch.is_inference_mode_enabled()


def can_write_directly(outs: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> bool:
    """If so, the kernel looks for overlaps. If not, `copied` does the writing."""
    if torch.compiler.is_dynamo_compiling():
        return False
    for out in outs:
        if _is_frozen(out):
            return False
    return _C.is_direct(*outs, *[each for each in inputs if each is not None])


def _can_reach(steps: _Steps, low: int, high: int) -> bool:
    """Whether some indices give an offset from `low` to `high`. Too long a search says yes."""
    counts: dict[int, int] = {}
    for stride, last in steps:
        counts[stride] = counts.get(stride, 0) + last
    strides = sorted(filter(None, counts), reverse=True)
    pending = [(0, low, sum([stride * counts[stride] for stride in strides]))]
    for _ in range(_LONGEST_SEARCH):
        if not pending:
            return False
        depth, start, reach = pending.pop()
        end = start + high - low
        if end < 0 or start > reach:
            continue
        if start <= 0:
            return True
        stride = strides[depth]
        reach -= stride * counts[stride]
        tried = range(max(-((reach - start) // stride), 0), min(end // stride, counts[stride]) + 1)
        pending += [(depth + 1, start - i * stride, reach) for i in tried[:_LONGEST_SEARCH]]
    return True


def _steps(out: Tensor) -> _Steps:
    pairs = zip(out.stride(), out.shape, strict=True)
    return [(int(stride) * out.itemsize, int(size) - 1) for stride, size in pairs if size > 1]


def _span(steps: _Steps) -> int:
    return sum([stride * last for stride, last in steps])


def _overlaps_itself(out: Tensor) -> bool:
    if out.numel() == 0 or out.is_contiguous():
        return False
    if torch.compiler.is_compiling():
        return any([out.stride(d) == 0 and out.shape[d] > 1 for d in range(out.ndim)])
    # Two indices first differ in some dim, by 1 or more. Later dims may differ either way.
    steps = _steps(out)
    for dim, (stride, last) in enumerate(steps):
        later = steps[dim + 1 :]
        gap = _span(later) - stride
        if _can_reach([(stride, last - 1), *later, *later], gap, gap):
            return True
    return False


def _address(out: Tensor) -> int:
    """0 for a tensor with no memory of its own to see."""
    try:
        storage = out.untyped_storage()
        return out.data_ptr() if storage.device.type != "meta" and storage.data_ptr() else 0
    except RuntimeError:
        return 0


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first.numel() == 0 or second.numel() == 0:
        return False
    if torch.compiler.is_compiling() or not (_address(first) and _address(second)):
        return first is second
    # Up from the start of the first, and down from the last element of the second.
    gap = second.data_ptr() + _span(_steps(second)) - first.data_ptr()
    low, high = gap - first.itemsize + 1, gap + second.itemsize - 1
    return _can_reach(_steps(first) + _steps(second), low, high)


def copied(outs: dict[str, Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Fills prepared outs. copy_ would refuse one only after writing those before it."""
    named = list(outs.items())
    for position, (name, out) in enumerate(named):
        if not torch.compiler.is_compiling() and _is_frozen(out):
            raise RuntimeError(
                f"{name} is an inference tensor: expected a normal one, or torch.inference_mode()"
            )
        if _overlaps_itself(out):
            raise RuntimeError(
                f"{name} has elements that share memory: expected a place for each result"
            )
        for earlier_name, earlier in named[:position]:
            if _overlap(earlier, out):
                raise RuntimeError(f"{earlier_name} overlaps {name}: expected separate memory")
    return [out.copy_(result) for out, result in zip(outs.values(), results, strict=True)]
