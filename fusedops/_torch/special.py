"""fusedops.special on tensors, with the names of _arrays/special.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops._spec import formulas
from fusedops._spec.special import is_python_number

from .base import tensors
from .base.composed import working_dtype
from .base.hooks import KERNEL_DTYPES
from .ops.slices import weighted

axis_error = IndexError


def namespace(_: object) -> Any:
    return torch


def has_kernel(tensor: Tensor) -> bool:
    """fusedops' own functions compose what else they have no kernel for."""
    return not tensor.is_complex()


def _floats(name: str, tensor: Tensor) -> Tensor:
    tensors.check_tensor(name, tensor, name, tensor)
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor if is_inexact else tensor.to(torch.get_default_dtype())


def operand(x: Tensor) -> Tensor:
    return _floats("x", x)


def _beside(name: str, value: Any, leader_name: str, leader: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        if value.ndim == 0 and value.is_cpu:
            return tensors.beside(name, value, leader)
        tensors.check_tensor(name, value, leader_name, leader)
        return value
    dtype = tensors.promoted_dtype([leader]) or torch.get_default_dtype()
    if is_python_number(value) or isinstance(value, (torch.SymInt, torch.SymFloat)):
        wide = torch.promote_types(dtype, torch.complex64) if type(value) is complex else dtype
        return leader.new_full((), value, dtype=wide)
    try:
        given = torch.asarray(value, copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} can't be made a tensor, like {leader_name}: {error}") from None
    if isinstance(value, (list, tuple)):  # again, as PyTorch's default dtype would round them
        wide = torch.promote_types(dtype, given.dtype) if given.is_complex() else dtype
        given = torch.asarray(value, dtype=wide)
    return given.to(leader.device)


def operands(a: Any, b: Any) -> tuple[Tensor, Any]:
    """Each has the result's dtype, or a narrower one that a kernel reads."""
    if b is None:
        return _floats("a", a), None
    if isinstance(a, Tensor) and not (isinstance(b, Tensor) and a.ndim == 0 and a.is_cpu):
        tensors.check_tensor("a", a, "a", a)
        b = _beside("b", b, "a", a)
    else:
        tensors.check_tensor("b", b, "b", b)
        a = _beside("a", a, "b", b)
    dtype = tensors.promoted_dtype([a, b]) or torch.get_default_dtype()
    a, b = [
        each
        if each.ndim > 0 and each.dtype in KERNEL_DTYPES and dtype in KERNEL_DTYPES
        else each.to(dtype)
        for each in (a, b)
    ]
    return a, b


def by_formula(formula: Callable[..., Any], first: Tensor, *others: Any) -> Any:
    return formula(torch, first.to(working_dtype(first.dtype)), *others).to(first.dtype)


def weighted_logsumexp(
    a: Tensor, b: Any, axes: list[int], keepdims: bool, with_signs: bool
) -> tuple[Any, Any]:
    if a.is_complex():
        return formulas.logsumexp(torch, a, b, axes, keepdims, with_signs)
    dtype = tensors.autocast_dtype(tensors.promoted_dtype([a, b]) or a.dtype, a)
    return weighted.logsumexp(a, b, axes, keepdims, dtype, with_signs)[:2]


def with_infinities(logs: Tensor, *_: Any) -> Tensor:
    """A slice with +inf stays NaN throughout, as in PyTorch."""
    return logs
