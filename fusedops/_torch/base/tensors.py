"""Checks and questions about tensor arguments that every operator has."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._spec.arguments import exceeds_fp32, type_name
from fusedops._spec.dialect import Dialect, promoted
from fusedops._spec.frameworks import is_array_scalar, is_number, is_traced_scalar

from .hooks import KERNEL_DTYPES

_DTYPES = {dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
_INTEGERS = {each for each in _DTYPES if re.match(r"torch\.u?int(8|\d\d)$", str(each))}
# Packed, quantized and raw dtypes, which PyTorch can't convert.
_OPAQUE = {each for each in _DTYPES if re.match(r"torch\.(float4|bits|q|u?int[1-7]$)", str(each))}


def check_tensor(name: str, value: Any, first_name: str, first: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is of type {type_name(value)}: expected a tensor, like {first_name}"
        )
    if value is not first and value.device != first.device:
        raise RuntimeError(
            f"{name} is on {value.device}: expected {first.device}, the device of {first_name}"
        )
    if value.layout != torch.strided or value.is_nested:
        given = "nested" if value.is_nested else value.layout
        raise NotImplementedError(f"{name} has layout {given}: expected torch.strided")
    if value.dtype in _OPAQUE:
        raise NotImplementedError(f"{name} has dtype {value.dtype}: expected one of plain numbers")


def check_dtype(dtype: Any) -> None:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is of type {type_name(dtype)}: expected a torch.dtype")
    if dtype is not None and dtype in _OPAQUE:
        raise NotImplementedError(f"dtype is {dtype}: expected one of plain numbers")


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


def from_scalar(name: str, value: Any, like: Tensor, dtype: torch.dtype) -> Tensor:
    """A 0-d tensor in the arithmetic's dtype. It is filled, as a copy from the host would wait."""
    if is_traced_scalar(value):  # as a number, each value would have a graph of its own
        return beside(name, torch.as_tensor(value).to(dtype), like)
    if not (is_number(value) or is_array_scalar(value)):
        raise TypeError(f"{name} is of type {type_name(value)}: expected a number or a tensor")
    if isinstance(value, (torch.SymInt, torch.SymFloat)):  # float() would fix a dynamic size
        return like.new_full((), torch.sym_float(value), dtype=dtype)
    number = float(value)
    return like.new_full((), number, dtype=torch.float64 if exceeds_fp32(number) else dtype)


def is_dtensor(*values: Any) -> bool:
    """Whether any is, without importing torch.distributed.tensor."""
    for each in values:
        is_other = each is not None and type(each) is not Tensor
        if is_other and isinstance(each, Tensor) and hasattr(each, "device_mesh"):
            return True
    return False


def has_kernel(tensors: Sequence[Tensor]) -> bool:
    for each in tensors:  # a loop takes half the time of all()
        if each.dtype not in KERNEL_DTYPES:
            return False
    first = tensors[0]
    return first.is_cuda or first.is_cpu or first.is_meta


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    for each in tensors:
        if each.requires_grad:
            return torch.is_grad_enabled()
    return False


def _promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """PyTorch has no rule for float8. Here it gives way to any wider dtype."""
    if first.itemsize > 1 and second.itemsize > 1:
        return torch.promote_types(first, second)
    if first.itemsize == second.itemsize:
        return torch.float32
    return first if first.itemsize > 1 else second


DIALECT = Dialect(
    boolean=torch.bool,
    float32=torch.float32,
    float64=torch.float64,
    promote=_promoted,
    complex_dtypes={dtype for dtype in _DTYPES if dtype.is_complex},
    index_dtypes=_INTEGERS,
    index_dtypes_in_words="integers",
    probability_dtypes={dtype for dtype in _DTYPES if dtype.is_floating_point},
    takes_batch_of_one=True,
    widens_results=False,
)


def promoted_dtype(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """None for integers."""
    dtype = tensors[0].dtype
    for each in tensors:
        if each.dtype != dtype:
            break
    else:
        if dtype.is_floating_point:
            return dtype
    inexact = [each for each in tensors if each.is_floating_point() or each.is_complex()]
    return promoted(inexact, DIALECT) if inexact else None


def autocast_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    if dtype.itemsize == 2 and like.is_cuda and torch.is_autocast_enabled():
        return torch.float32
    return dtype
