"""The operators on logits, for arrays that are not PyTorch's."""

import math
from typing import Any

from fusedops import _C
from fusedops._spec import token_shapes as _token_shapes
from fusedops._spec import tokens as _token_options
from fusedops._spec.arguments import MAX_DIMS, Shape, check_shape
from fusedops._spec.tokens import (
    FINISH,
    FORWARD,
    KERNEL_FIELDS,
    PARTIAL,
    Tokens,
    index_name,
    is_loss,
)

from .dlpack import Call, View
from .libraries import is_scalar, library_of


def without_unit_dims(shape: Shape) -> Shape:
    """A shape that an array can always take without a copy."""
    return (0,) if 0 in shape else tuple(size for size in shape if size != 1)


class TokenCall:
    """The arguments beside the logits, checked."""

    def __init__(self, call: Call, tokens: Tokens, shape: Shape, classes: int) -> None:
        self._call, self._shape, self._classes = call, shape, classes
        index, weight, scale = tokens[:3]
        name = index_name(tokens.form)
        is_integer = library_of(index, "numpy", "cupy") and index.dtype.kind in "iu"
        if is_integer and index.dtype not in ("int32", "int64"):
            index = call.converted(index, "int64")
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

    def run(self, step: int, input: View, dim: int, tokens: Tokens, *written: View | None) -> None:
        call = self._call
        view = call.view_own if step == PARTIAL else call.view
        arrays = [None if each is None else view("", each).capsule for each in tokens[:3]]
        given: list[Any] = [
            input.capsule,
            dim,
            *arrays,
            *tokens[3:KERNEL_FIELDS],
            step,
            0,
            self._classes,
        ]
        given += [*[each and each.capsule for each in written], *[None] * (7 - len(written))]
        _C.tokens(call.allocator, call.stream, *given)

    def results(self, input_dtype: str, dtype: str, fixed: bool, out: Any) -> list[View]:
        form = self.tokens.form
        if not is_loss(form):
            dtype, fixed = self.stats_dtype(input_dtype), True
        shapes = _token_shapes.result_shapes(self._index.shape, self._shape, form)
        outs = _token_shapes.named_outs(out, form).items()
        return [
            self._call.result(name, given, shape, dtype, fixed)
            for (name, given), shape in zip(outs, shapes, strict=True)
        ]

    def finish(self, partial: Any, results: list[View]) -> None:
        """`partial` is (fields, tokens). The kernel takes it with two dims before the tokens'."""
        call, shape, tokens = self._call, self._shape, self.tokens
        if len(shape) + 2 > MAX_DIMS:
            dims, shape = len(shape), without_unit_dims(shape)

            def squeezed(array: Any) -> Any:
                if array is None or array.ndim == 0:
                    return array
                return array.reshape((*shape, *array.shape[dims:]))

            tokens = tokens._replace(indices=squeezed(tokens.indices), scale=squeezed(tokens.scale))
            results = [call.view("out", squeezed(call.adopted("out", r.array))) for r in results]
        merged = call.view_own("stats", partial.reshape(1, len(partial), *shape))
        self.run(FINISH, merged, 0, tokens, *results)


def first_out(out: Any) -> Any:
    return out[0] if isinstance(out, (tuple, list)) and out else out


def with_scalar_as_number(tokens: Tokens) -> Tokens:
    """For those of NumPy's scalars that don't pass as Python's numbers."""
    if tokens.scale is None or not is_scalar(tokens.scale):
        return tokens
    number = _token_options.for_logprobs(None, float(tokens.scale), None, False).scale_number
    return tokens._replace(scale=None, scale_number=number)


def arrays_of(results: list[View]) -> list[Any]:
    return [*[each.array for each in results], None][:3]


def from_logits(logits: Any, tokens: Tokens, dtype: Any, check_targets: bool, out: Any) -> Any:
    name = "input" if is_loss(tokens.form) else "logits"
    with Call(name, logits, first_out(out)) as call:
        view = call.floats(name, logits)
        dim = _token_shapes.class_dim(view.shape, tokens.form)
        shape = _token_shapes.without(view.shape, dim)
        checked = TokenCall(call, with_scalar_as_number(tokens), shape, view.shape[dim])
        if check_targets:
            checked.check_targets()
        wanted = view.dtype if dtype is None else call.dtype_name(dtype)
        results = checked.results(view.dtype, wanted, dtype is not None, out)
        checked.run(FORWARD, view, dim, checked.tokens, *results)
    return arrays_of(results)
