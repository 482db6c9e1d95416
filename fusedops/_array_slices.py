"""logsumexp and softmax on arrays that are not PyTorch's."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from . import _C, _arguments
from ._dlpack import Call, is_array, promoted


class _Scores:
    """input * scale + bias where mask is true, checked and exported."""

    def __init__(self, input: Any, scale: Any, bias: Any, mask: Any, dtype: Any, out: Any) -> None:
        self._call = call = Call("input", input, out)
        self._out = out
        views = {"input": call.floats("input", input)}
        number = 1.0
        if isinstance(scale, Real):
            number = float(scale)
        elif is_array(scale):
            views["scale"] = call.floats("scale", scale)
        elif scale is not None:
            given = _arguments.type_name(scale)
            raise TypeError(f"scale is of type {given}: expected a number or an array")
        if bias is not None:
            views["bias"] = call.floats("bias", bias)
        self._dtype_is_fixed = dtype is not None
        self._dtype = promoted(list(views.values())) if dtype is None else call.dtype_name(dtype)
        if mask is not None:
            views["mask"] = call.view("mask", mask)
            if views["mask"].dtype != "bool":
                given = getattr(mask, "dtype", views["mask"].dtype)
                raise RuntimeError(f"mask has dtype {given}: expected bool")
        self.shape = _arguments.broadcast_shape({name: view.shape for name, view in views.items()})
        capsule = {name: view.capsule for name, view in views.items()}.get
        self._operands = (
            capsule("input"),
            capsule("scale"),
            number,
            capsule("bias"),
            capsule("mask"),
        )

    def run(self, kernel: Callable[..., None], shape: _arguments.Shape, *options: object) -> Any:
        call = self._call
        with call.result("out", self._out, shape, self._dtype, self._dtype_is_fixed) as (out, view):
            kernel(call.allocator, call.stream, *self._operands, *options, view)
        return out


def logsumexp(
    input: Any, dim: Any, keepdim: bool, scale: Any, bias: Any, mask: Any, dtype: Any, out: Any
) -> Any:
    scores = _Scores(input, scale, bias, mask, dtype, out)
    dims = _arguments.several_dims(dim, len(scores.shape))
    _arguments.check_flag("keepdim", keepdim)
    shape = _arguments.reduced_shape(scores.shape, dims, keepdim)
    return scores.run(_C.logsumexp, shape, dims, None)


def softmax(
    input: Any, dim: Any, log: bool, scale: Any, bias: Any, mask: Any, dtype: Any, out: Any
) -> Any:
    scores = _Scores(input, scale, bias, mask, dtype, out)
    return scores.run(_C.softmax, scores.shape, _arguments.one_dim(dim, len(scores.shape)), log)
