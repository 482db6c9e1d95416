"""Checks and questions about tensor arguments that every operator has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._arguments import Shape, check_shape, type_name
from .hooks import KERNEL_DTYPES


def check_tensor(name: str, value: Any, first_name: str, first: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is of type {type_name(value)}: expected a tensor, like {first_name}"
        )
    if value.device != first.device:
        raise RuntimeError(
            f"{name} is on {value.device}: expected {first.device}, the device of {first_name}"
        )
    if value.layout != torch.strided or value.is_nested:
        given = "nested" if value.is_nested else value.layout
        raise NotImplementedError(f"{name} has layout {given}: expected torch.strided")


def check_dtype(dtype: Any) -> None:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is of type {type_name(dtype)}: expected a torch.dtype")


def dtype_of_out(out: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None and out.dtype != dtype:
        raise RuntimeError(f"out has dtype {out.dtype}: expected {dtype}, as dtype says")
    return out.dtype


def beside(name: str, operand: Any, input: Tensor) -> Tensor:
    """As in PyTorch's arithmetic, a 0-d tensor on the CPU goes with any device."""
    if isinstance(operand, Tensor) and operand.ndim == 0 and operand.is_cpu and not input.is_cpu:
        if operand.requires_grad or torch.compiler.is_compiling():
            return operand.to(input.device, non_blocking=True)
        return input.new_full((), operand.item(), dtype=operand.dtype)
    check_tensor(name, operand, "input", input)
    return operand  # type: ignore[no-any-return]


def is_dtensor(*values: Any) -> bool:
    """Whether any is, without importing torch.distributed.tensor."""
    return any([isinstance(each, Tensor) and hasattr(each, "device_mesh") for each in values])


def on_dtensors() -> Any:
    """Imported late, as torch.distributed.tensor takes a second to load."""
    import fusedops._torch.dtensors as dtensors

    return dtensors


def has_kernel(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    if not (first.is_cuda or first.is_cpu or first.is_meta):
        return False
    return all([tensor.dtype in KERNEL_DTYPES for tensor in tensors])


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


def promoted_dtype(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """PyTorch's rule, under which 0-d tensors count only when all are. None for integers."""
    inexact = [each for each in tensors if each.is_floating_point() or each.is_complex()]
    if not inexact:
        return None
    deciding = [each for each in inexact if each.ndim > 0 or each.is_complex()] or inexact
    dtype = deciding[0].dtype
    for each in deciding[1:]:
        dtype = torch.promote_types(dtype, each.dtype)
    return dtype


def autocast_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    if dtype.itemsize == 2 and like.is_cuda and torch.is_autocast_enabled():
        return torch.float32
    return dtype


def prepare_out(name: str, out: Tensor, shape: Shape, inputs: Sequence[Tensor]) -> None:
    """As in PyTorch, an `out` with no elements takes the result's shape."""
    if needs_gradient([*inputs, out]):
        raise RuntimeError(
            "out is given, but an argument requires grad: expected no out=, or torch.no_grad()"
        )
    if out.numel() == 0 and out.shape != shape:
        out.resize_(shape)
    check_shape(name, out.shape, shape)


def can_write_directly(outs: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> bool:
    """If not, copy_ does the writing, with all of PyTorch's own checks."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if not torch.is_inference_mode_enabled() and any([out.is_inference() for out in outs]):
        return False
    return _C.is_direct(*outs, *[each for each in inputs if each is not None])
