"""The slice operators' front end for tensors: checks, dtypes, and the way to a result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec import slices as spec
from fusedops._spec.frameworks import is_number
from fusedops._spec.slices import Scores, SliceOperator
from fusedops._torch.base import outs, tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import workspace

from . import logsumexp, softmax
from .scores import Request

OPERATORS: dict[str, Callable[[Request], Any]] = {
    "logsumexp": logsumexp.logsumexp,
    "softmax": softmax.softmax,
    "log_softmax": softmax.log_softmax,
}


def _result_dtype(natural: torch.dtype, input: Tensor, dtype: Any, out: Any) -> torch.dtype:
    if dtype is None and out is None:
        return tensors.autocast_dtype(natural, input)
    tensors.check_dtype(dtype)
    if out is not None:
        tensors.check_tensor("out", out, "input", input)
        dtype = tensors.dtype_of_out(out, dtype)
    if not (dtype.is_complex or (dtype.is_floating_point and not natural.is_complex)):
        name = "dtype is" if out is None else "out has dtype"
        wanted = "a complex" if natural.is_complex else "a floating-point"
        raise NotImplementedError(f"{name} {dtype}: expected {wanted} dtype")
    return dtype  # type: ignore[no-any-return]


def checked(
    operator: SliceOperator,
    input: Tensor,
    dim: Any,
    keepdim: bool = False,
    scale: Any = None,
    bias: Any = None,
    mask: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Request:
    tensors.check_tensor("input", input, "input", input)
    floats, number = [input], 1.0
    has_scale, is_scalar_scale, is_scalar_bias = scale is not None, False, False
    if has_scale:
        if isinstance(scale, Tensor):
            scale = tensors.beside("scale", scale, input)
            floats.append(scale)
        elif is_number(scale):
            scale, number = None, float(scale)
        else:
            is_scalar_scale = True
    if bias is not None:
        is_scalar_bias = not isinstance(bias, Tensor)
        if not is_scalar_bias:
            bias = tensors.beside("bias", bias, input)
            floats.append(bias)
    if mask is not None:
        mask = tensors.beside("mask", mask, input)
        spec.check_mask(mask, tensors.DIALECT)
    # As in PyTorch, scalars have no say in the dtype.
    natural = tensors.promoted_dtype(floats)
    is_integral = natural is None and dtype is None and not (has_scale or is_scalar_bias)
    dtype = _result_dtype(natural or torch.get_default_dtype(), input, dtype, out)
    if is_scalar_scale:
        scale = tensors.from_scalar("scale", scale, input, working_dtype(dtype, *floats))
    if is_scalar_bias:
        bias = tensors.from_scalar("bias", bias, input, working_dtype(dtype, *floats))
    scores = Scores(input, scale, number, bias, mask)
    shape = spec.shape_of(scores)
    dims = spec.checked_dims(operator, shape, dim, keepdim)
    if is_integral and not operator.takes_any_number:
        raise NotImplementedError(f"input has dtype {input.dtype}: expected floats, or a dtype=")
    if dtype.is_complex and not operator.takes_any_number:
        raise NotImplementedError(
            f"the result would be {dtype}: {operator.name} expects real numbers"
        )
    return Request(scores, shape, dims, keepdim, dtype, floats)


def wrote_directly(operator: SliceOperator, request: Request, out: Tensor) -> bool:
    """Either way, `out` has been checked."""
    scores, shape, dims, keepdim, _, floats = request
    outs.prepare([("out", out, spec.result_shape(operator, shape, dims, keepdim))], floats)
    if not (request.has_kernel() and outs.can_write_directly([out], [*floats, scores.mask])):
        return False
    getattr(_C, operator.name)(workspace, None, *scores, dims, *operator.binding_options, out)
    torch.autograd.graph.increment_version(out)
    return True


def run(operator: SliceOperator, request: Request) -> Any:
    return OPERATORS[operator.name](request)
