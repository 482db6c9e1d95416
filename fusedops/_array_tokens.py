"""The operators on logits and on a linear head, for arrays that are not PyTorch's."""

import math
from contextlib import ExitStack
from typing import Any

from . import _C, _token_options, _token_shapes
from ._arguments import Shape, check_shape, type_name
from ._chunks import Chunks, aligned_part, padded
from ._dlpack import Call, View, library_of
from ._token_options import (
    FINISH,
    FORWARD,
    KERNEL_FIELDS,
    PARTIAL,
    PARTIAL_FIELDS,
    Tokens,
    index_name,
    is_loss,
)


class _TokenCall:
    """The arguments beside the logits, checked."""

    def __init__(self, call: Call, tokens: Tokens, shape: Shape, classes: int) -> None:
        self._call, self._shape, self._classes = call, shape, classes
        index, weight, scale = tokens[:3]
        name = index_name(tokens.form)
        if library_of(index, "numpy", "cupy") and index.dtype.kind in "iu":
            index = index.astype("int32" if index.dtype == "int32" else "int64", copy=False)
        self._index = call.view(name, index)
        if self._index.dtype not in ("int32", "int64"):
            given = getattr(index, "dtype", self._index.dtype)
            raise RuntimeError(f"{name} has dtype {given}: expected int64 or int32")
        _token_shapes.check_index(self._index.shape, shape, tokens.form)
        self.picks = math.prod(self._index.shape[len(shape) :])
        self._is_wide = len(shape) >= _token_options.MOST_DIMS_IN_FP32
        if weight is not None:
            weight = self._floats("weight", weight)
            check_shape("weight", call.view("weight", weight).shape, (classes,))
        if scale is not None:
            scale = self._floats("scale", scale)
            if library := library_of(scale, "numpy", "cupy"):
                own = _token_shapes.scale_shape(scale.shape, shape)
                scale = library.broadcast_to(scale.reshape(own), shape).copy()
        self.tokens = Tokens(index, weight, scale, *tokens[3:])

    def _floats(self, name: str, array: Any) -> Any:
        array = self._call.as_floats(name, array)
        self._is_wide |= self._call.floats(name, array).dtype == "float64"
        return array

    def check_targets(self) -> None:
        target = self.tokens.indices
        on_host = target.get() if library_of(target, "cupy") else target
        _C.check_indices(
            self._call.view("target", on_host).capsule, self._classes, self.tokens.ignore_index
        )

    def stats_dtype(self, *dtypes: str) -> str:
        return "float64" if self._is_wide or "float64" in dtypes else "float32"

    def run(self, step: int, input: View, dim: int, tokens: Tokens, *written: object) -> None:
        call = self._call
        arrays = [None if each is None else call.view("", each).capsule for each in tokens[:3]]
        given: list[Any] = [
            input.capsule,
            dim,
            *arrays,
            *tokens[3:KERNEL_FIELDS],
            step,
            0,
            self._classes,
        ]
        given += [*written, *[None] * (7 - len(written))]
        _C.tokens(call.allocator, call.stream, *given)

    def results(self, step: int, input: View, dim: int, dtype: str, fixed: bool, out: Any) -> Any:
        form = self.tokens.form
        if not is_loss(form):
            dtype, fixed = self.stats_dtype(input.dtype), True
        shapes = _token_shapes.result_shapes(self._index.shape, self._shape, form)
        outs = _token_shapes.named_outs(out, form).items()
        with ExitStack() as stack:
            pairs = [
                stack.enter_context(self._call.result(name, given, shape, dtype, fixed))
                for (name, given), shape in zip(outs, shapes, strict=True)
            ]
            self.run(step, input, dim, self.tokens, *[capsule for _, capsule in pairs])
        return [*[array for array, _ in pairs], None][:3]


def _first_out(out: Any) -> Any:
    return out[0] if isinstance(out, (tuple, list)) and out else out


def from_logits(logits: Any, tokens: Tokens, dtype: Any, check_targets: bool, out: Any) -> Any:
    name = "input" if is_loss(tokens.form) else "logits"
    call = Call(name, logits, _first_out(out))
    view = call.floats(name, logits)
    dim = _token_shapes.class_dim(view.shape, tokens.form)
    checked = _TokenCall(call, tokens, _token_shapes.without(view.shape, dim), view.shape[dim])
    if check_targets:
        checked.check_targets()
    wanted = view.dtype if dtype is None else call.dtype_name(dtype)
    return checked.results(FORWARD, view, dim, wanted, dtype is not None, out)


def _multiplying_library(input: Any, out: Any) -> Any:
    library = library_of(input, "numpy", "cupy") or library_of(_first_out(out), "numpy", "cupy")
    if library is None:
        raise TypeError(
            f"input is of type {type_name(input)}, for which fusedops can't allocate logits: "
            "expected a NumPy or CuPy array as out="
        )
    return library


def from_head(
    input: Any,
    linear_weight: Any,
    bias: Any,
    limit: int,
    tokens: Tokens,
    dtype: Any,
    check_targets: bool,
    skip_ignored: bool,
    out: Any,
) -> Any:
    call = Call("input", input, _first_out(out))
    library = _multiplying_library(input, out)

    def adopted(name: str, array: Any) -> Any:
        if array is None or library_of(array, library.__name__):
            return array
        call.view(name, array)
        return library.from_dlpack(array)

    named = {"input": input, "linear_weight": linear_weight, "linear_bias": bias}
    input, linear_weight, bias = [
        None
        if array is None and name == "linear_bias"
        else call.as_floats(name, adopted(name, array))
        for name, array in named.items()
    ]
    names = index_name(tokens.form), "weight", "scale"
    tokens = Tokens._make([*map(adopted, names, tokens[:3]), *tokens[3:]])
    call = Call("input", input, None)
    _token_shapes.check_head(input.shape, linear_weight.shape, None if bias is None else bias.shape)
    for name, array in (("linear_weight", linear_weight), ("linear_bias", bias)):
        if array is not None and array.dtype != input.dtype:
            raise RuntimeError(f"{name} has dtype {array.dtype}: expected {input.dtype}, as input")
    shape, (classes, hidden) = input.shape[:-1], linear_weight.shape
    checked = _TokenCall(call, tokens, shape, classes)
    if check_targets:
        checked.check_targets()
    wanted = str(input.dtype) if dtype is None else call.dtype_name(dtype)
    if is_loss(tokens.form) and out is not None:
        call.view("out", out)
        wanted = wanted if dtype is not None else call.floats("out", out).dtype

    count = math.prod(shape)
    index, weight, scale = checked.tokens[:3]
    index = index.reshape(count, *index.shape[len(shape) :])
    rows = library.flatnonzero(index != tokens.ignore_index) if skip_ignored else None
    pitch = padded(classes, input.itemsize)
    chunks = Chunks(count if rows is None else len(rows), (pitch + hidden) * input.itemsize, limit)
    buffer = call.empty((chunks.size, pitch), str(input.dtype))
    scratch = call.empty((chunks.cublas_bytes,), "uint8") if call.on_cuda else None
    stats_dtype = checked.stats_dtype(str(input.dtype), wanted)
    partial = call.empty((PARTIAL_FIELDS + checked.picks, count), stats_dtype)
    flat, linear_weight = input.reshape(count, hidden), library.ascontiguousarray(linear_weight)
    for chunk in chunks:
        taken = chunk if rows is None else rows[chunk]
        states = library.ascontiguousarray(flat[taken])
        logits = buffer[: len(states), :classes]
        _multiply(call, library, states, linear_weight.T, bias, logits, scratch)
        own = Tokens(
            index[taken], weight, None if scale is None else scale.ravel()[taken], *tokens[3:]
        )
        part = call.empty((len(partial), len(states)), stats_dtype)
        written = None, None, None, call.view("stats", part).capsule
        checked.run(PARTIAL, call.view("logits", logits), 1, own, *written)
        partial[:, taken] = part
    merged = call.view("stats", partial.reshape(1, len(partial), *shape))
    return checked.results(FINISH, merged, 0, wanted, dtype is not None, out)


def _multiply(
    call: Call, library: Any, left: Any, right: Any, bias: Any, result: Any, scratch: Any
) -> None:
    if scratch is None or right.size == 0:
        library.matmul(left, right, out=result)
        if bias is not None:
            result += bias
        return
    whole = aligned_part(result.shape[1], result.itemsize)
    for part in (slice(0, whole), slice(whole, None))[: 1 + (whole < result.shape[1])]:
        own_bias = None if bias is None else bias[part].copy()
        arrays = left, right[:, part], own_bias, result[:, part], scratch
        given: list[Any] = [
            None if each is None else call.view("", each).capsule for each in arrays
        ]
        _C.product(None, call.stream, *given, False, False)  # type: ignore[call-arg]
