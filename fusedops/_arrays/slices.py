"""logsumexp and softmax on arrays that are not PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

from fusedops import _C
from fusedops._spec import arguments as _arguments

from .dlpack import Call, View, is_array, promoted
from .libraries import is_scalar

_LARGEST_FLOAT32 = (2 - 2**-23) * 2.0**127


class _Scores:
    """input * scale + bias where mask is true, checked and exported."""

    def __init__(
        self, call: Call, input: Any, scale: Any, bias: Any, mask: Any, dtype: Any
    ) -> None:
        self._call = call
        self._views = views = {"input": call.floats("input", input)}
        self._numbers: dict[str, float] = {}
        for name, option in (("scale", scale), ("bias", bias)):
            if option is None:
                continue
            if is_scalar(option):
                self._numbers[name] = float(option)
            elif is_array(option):
                views[name] = call.floats(name, option)
            else:
                given = _arguments.type_name(option)
                raise TypeError(f"{name} is of type {given}: expected a number or an array")
        self._dtype_is_fixed = dtype is not None
        self._dtype = promoted(list(views.values())) if dtype is None else call.dtype_name(dtype)
        if mask is not None:
            views["mask"] = call.view("mask", mask)
            if views["mask"].dtype != "bool":
                given = getattr(mask, "dtype", views["mask"].dtype)
                raise RuntimeError(f"mask has dtype {given}: expected bool")
        self.shape = _arguments.broadcast_shape({name: view.shape for name, view in views.items()})

    def _number_as_bias(self, number: float, result: View) -> View:
        """In the arithmetic's dtype, since an fp64 array would make all of it fp64."""
        is_wide = any(view.dtype == "float64" for view in (result, *self._views.values()))
        is_wide |= _LARGEST_FLOAT32 < abs(number) < math.inf
        return self._call.number("bias", number, "float64" if is_wide else "float32")

    def run(
        self, kernel: Callable[..., None], out: Any, shape: _arguments.Shape, *options: object
    ) -> Any:
        call = self._call
        result = call.result("out", out, shape, self._dtype, self._dtype_is_fixed)
        if "bias" in self._numbers:
            self._views["bias"] = self._number_as_bias(self._numbers["bias"], result)
        capsule = {name: view.capsule for name, view in self._views.items()}.get
        scale = capsule("scale"), self._numbers.get("scale", 1.0)
        operands = capsule("input"), *scale, capsule("bias"), capsule("mask")
        kernel(call.allocator, call.stream, *operands, *options, result.capsule)
        return result.array


def logsumexp(
    input: Any, dim: Any, keepdim: bool, scale: Any, bias: Any, mask: Any, dtype: Any, out: Any
) -> Any:
    with Call("input", input, out) as call:
        scores = _Scores(call, input, scale, bias, mask, dtype)
        dims = _arguments.several_dims(dim, len(scores.shape))
        _arguments.check_flag("keepdim", keepdim)
        shape = _arguments.reduced_shape(scores.shape, dims, keepdim)
        return scores.run(_C.logsumexp, out, shape, dims, None)


def softmax(
    input: Any, dim: Any, log: bool, scale: Any, bias: Any, mask: Any, dtype: Any, out: Any
) -> Any:
    with Call("input", input, out) as call:
        scores = _Scores(call, input, scale, bias, mask, dtype)
        dims = _arguments.one_dim(dim, len(scores.shape))
        return scores.run(_C.softmax, out, scores.shape, dims, log)
