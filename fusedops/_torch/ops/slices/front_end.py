"""The front end of logsumexp and softmax for tensors: checks, dtypes, and the way to a result."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec import arguments as _arguments
from fusedops._spec.frameworks import is_number
from fusedops._torch.base import outs, tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import KERNEL_DTYPES, workspace

from . import scores
from .logsumexp import forward as logsumexp_operator
from .softmax import forward as softmax_operator

# Up to this length, backward finds a slice's maximum and sum again for less than storing them.
_LONGEST_RECOMPUTED = 128


class _Scores:
    """input * scale + bias where mask is true, checked."""

    def __init__(
        self, input: Tensor, scale: Any, bias: Any, mask: Any, dtype: Any, out: Any
    ) -> None:
        tensors.check_tensor("input", input, "input", input)
        self.input, self.floats = input, [input]
        number, is_scalar_scale, is_scalar_bias = 1.0, False, False
        if scale is not None:
            if isinstance(scale, Tensor):
                scale = tensors.beside("scale", scale, input)
                self.floats.append(scale)
            elif is_number(scale):
                scale, number = None, float(scale)
            else:
                is_scalar_scale = True
        if bias is not None:
            is_scalar_bias = not isinstance(bias, Tensor)
            if not is_scalar_bias:
                bias = tensors.beside("bias", bias, input)
                self.floats.append(bias)
        if mask is not None:
            mask = tensors.beside("mask", mask, input)
            if mask.dtype != torch.bool:
                raise RuntimeError(f"mask has dtype {mask.dtype}: expected torch.bool")
        # As in PyTorch, scalars have no say in the dtype.
        self.natural_dtype = tensors.promoted_dtype(self.floats)
        self.dtype = self._result_dtype(dtype, out)
        if is_scalar_scale:
            scale = self._scalar("scale", scale)
        if is_scalar_bias:
            bias = self._scalar("bias", bias)
        self.mask = mask
        self.operands = input, scale, number, bias, mask
        self.shape = scores.shape_of(input, scale, bias, mask)

    def _scalar(self, name: str, value: Any) -> Tensor:
        working = working_dtype(self.dtype, *self.floats)
        return tensors.from_scalar(name, value, self.input, working)

    def _result_dtype(self, dtype: Any, out: Any) -> torch.dtype:
        tensors.check_dtype(dtype)
        natural = self.natural_dtype or torch.get_default_dtype()
        if out is not None:
            tensors.check_tensor("out", out, "input", self.input)
            dtype = tensors.dtype_of_out(out, dtype)
        elif dtype is None:
            return tensors.autocast_dtype(natural, self.input)
        if not (dtype.is_complex or (dtype.is_floating_point and not natural.is_complex)):
            name = "dtype is" if out is None else "out has dtype"
            wanted = "a complex" if natural.is_complex else "a floating-point"
            raise NotImplementedError(f"{name} {dtype}: expected {wanted} dtype")
        return dtype  # type: ignore[no-any-return]

    def has_kernel(self, dtype: torch.dtype) -> bool:
        return dtype in KERNEL_DTYPES and tensors.has_kernel(self.floats)

    def runner(self, operator: Any, name: str, dtype: torch.dtype) -> Any:
        if tensors.is_dtensor(*self.floats, self.mask):
            return getattr(tensors.on_dtensors(), name)
        return operator if self.has_kernel(dtype) else operator.composed

    def wrote_directly(
        self, kernel: Any, out: Tensor, shape: _arguments.Shape, *options: object
    ) -> bool:
        outs.prepare([("out", out, shape)], self.floats)
        if not self.has_kernel(out.dtype):
            return False
        if not outs.can_write_directly([out], [*self.floats, self.mask]):
            return False
        kernel(workspace, None, *self.operands, *options, out)
        torch.autograd.graph.increment_version(out)
        return True


def _is_short(shape: Sequence[int], dims: Sequence[int]) -> bool:
    short = math.prod([shape[dim] for dim in dims]) <= _LONGEST_RECOMPUTED
    if torch.compiler.is_compiling():
        # A plain comparison would split a dynamic size into two graphs.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(short)
    return bool(short)


def logsumexp(
    input: Tensor, dim: Any, keepdim: bool, scale: Any, bias: Any, mask: Any, dtype: Any, out: Any
) -> Any:
    call = _Scores(input, scale, bias, mask, dtype, out)
    dims = _arguments.several_dims(dim, len(call.shape))
    _arguments.check_flag("keepdim", keepdim)
    dtype = call.dtype
    if out is not None:
        shape = _arguments.reduced_shape(call.shape, dims, keepdim)
        if call.wrote_directly(_C.logsumexp, out, shape, dims, None):
            return out
    keep_stats = tensors.needs_gradient(call.floats) and (
        len(dims) > 1 or not _is_short(call.shape, dims)
    )
    run = call.runner(logsumexp_operator, "logsumexp", dtype)
    result = run(*call.operands, dims, keepdim, dtype, keep_stats)[0]
    return result if out is None else outs.copied({"out": out}, [result])[0]


def softmax(
    input: Tensor, dim: Any, log: bool, scale: Any, bias: Any, mask: Any, dtype: Any, out: Any
) -> Any:
    call = _Scores(input, scale, bias, mask, dtype, out)
    dims = _arguments.one_dim(dim, len(call.shape))
    is_integral = call.natural_dtype is None and dtype is None and scale is None
    if is_integral and (bias is None or isinstance(bias, Tensor)):
        raise NotImplementedError(f"input has dtype {input.dtype}: expected floats, or a dtype=")
    dtype = call.dtype
    if dtype.is_complex:
        raise NotImplementedError(f"the result would be {dtype}: softmax expects real numbers")
    if out is not None and call.wrote_directly(_C.softmax, out, tuple(call.shape), dims, log):
        return out
    run = call.runner(softmax_operator, "softmax", dtype)
    result = run(*call.operands, dims, log, dtype)
    return result if out is None else outs.copied({"out": out}, [result])[0]
