"""The operators on logits, for arrays that are not PyTorch's."""

from typing import Any

from fusedops import _C
from fusedops._spec import token_shapes
from fusedops._spec.arguments import Shape, without
from fusedops._spec.soft import Soft, against_probabilities
from fusedops._spec.tokens import (
    FORMS,
    Classes,
    Results,
    Tokens,
    detail_fields,
    stats_fields,
    with_arrays,
)

from . import soft
from .dlpack import DIALECT, Call, View, capsule
from .libraries import library_of


def _index_view(call: Call, name: str, index: Any) -> View:
    is_integer = library_of(index, "numpy", "cupy") and index.dtype.kind in "iu"
    if is_integer and (index.itemsize < 4 or index.dtype.kind == "u" or not index.dtype.isnative):
        index = call.converted(index, "int64")
    return call.view(name, index)


class TokenCall:
    """The arguments beside the logits, checked. `shape` is the tokens'.

    `tokens` has them as arrays, and `exported` and `vocabulary` as C takes them.
    """

    def __init__(
        self, call: Call, tokens: Tokens, shape: Shape, classes: int, dim: int | None = None
    ) -> None:
        self._call, self._shape, self._form = call, shape, FORMS[tokens.form]
        self._index = index = _index_view(call, self._form.index_name, tokens.indices)
        weight = None if tokens.weight is None else call.floats("weight", tokens.weight)
        token_weight = mask = None
        if tokens.token_weight is not None:
            token_weight = call.floats("token_weight", tokens.token_weight)
        if tokens.mask is not None:
            mask = call.view("mask", tokens.mask)
        dim = len(shape) if dim is None else dim
        logits = (*shape[:dim], classes, *shape[dim:])
        unscaled = with_arrays(tokens, index, weight, None, token_weight, mask)
        token_shapes.check_operands(unscaled, logits, dim, DIALECT)
        scale = None if tokens.scale is None else self._scale_view(tokens.scale)
        self._scale_dtype = scale and scale.dtype
        views = index, weight, scale, token_weight, mask
        self._views = with_arrays(tokens, *views)
        self.holds_probabilities = index.dtype in DIALECT.probability_dtypes
        self._dtypes = [each.dtype for each in views if each is not None]
        self.tokens = with_arrays(tokens, *[each and each.array for each in views])
        self.exported = with_arrays(tokens, *map(capsule, views))
        self.vocabulary = Classes(0, classes, capsule(weight))

    def _scale_view(self, scale: Any) -> View:
        view = self._call.not_a_number("scale", scale)
        own = token_shapes.scale_shape(view.shape, self._shape, self._form)
        library = library_of(view.array, "numpy", "cupy")
        if library is None:
            return view
        whole = library.broadcast_to(view.array.reshape(own), self._shape).copy()
        return self._call.view("scale", whole)

    def as_soft(self) -> Soft:
        """With a view for each array."""
        return against_probabilities(self._views)

    def check_targets(self) -> None:
        if self.holds_probabilities:
            return
        target, classes = self.tokens.indices, self.vocabulary.classes
        on_host = self._call.view("target", target.get() if library_of(target, "cupy") else target)
        _C.check_indices(on_host.capsule, classes, self.tokens.ignore_index, "target")

    def results(self, logits_dtype: str, dtype: str, fixed: bool, out: Any) -> Results:
        """With a view for each that the call has."""
        form, ndim = self._form, len(self._shape) + 1
        if not form.is_loss:
            fixed = True
            dtype = token_shapes.logprobs_dtype(logits_dtype, ndim, self._scale_dtype, DIALECT)
        shapes = token_shapes.result_shapes(self._index.shape, self._shape, form)
        outs = token_shapes.named_outs(out, form).items()
        usual = [
            self._call.result(name, given, shape, dtype, fixed)
            for (name, given), shape in zip(outs, shapes, strict=True)
        ]
        if not self.tokens.details:
            return Results(*usual)
        dtypes = [logits_dtype, usual[0].dtype, *self._dtypes]
        working = "float64" if token_shapes.works_in_fp64(ndim, dtypes, DIALECT) else "float32"
        return Results(*usual, **self._details(working, out))

    def _details(self, working: str, out: Any) -> dict[str, View]:
        """And the stats, by which C finds their places."""
        call, shape = self._call, self._shape
        call.use_library_of(first_out(out), "details")
        made = {"stats": call.empty((stats_fields(self.tokens), *shape), working)}
        for field in detail_fields(self.tokens):
            made[field] = call.empty(shape, "int64" if field == "argmax" else working)
        return {field: call.view_own(field, each) for field, each in made.items()}


def first_out(out: Any) -> Any:
    return out[0] if isinstance(out, (tuple, list)) and out else out


def arrays_of(results: Results) -> Results:
    return Results(*[each and each.array for each in results])


def from_logits(logits: Any, tokens: Tokens, dtype: Any, check_targets: bool, out: Any) -> Results:
    form = FORMS[tokens.form]
    with Call(form.logits_name, logits, first_out(out)) as call:
        view = call.floats(form.logits_name, logits)
        dim = token_shapes.class_dim(view.shape, form)
        shape = without(view.shape, dim)
        checked = TokenCall(call, tokens, shape, view.shape[dim], dim)
        if check_targets:
            checked.check_targets()
        wanted = view.dtype if dtype is None else call.dtype_name(dtype)
        results = checked.results(view.dtype, wanted, dtype is not None, out)
        if checked.holds_probabilities:
            soft.on_logits(call, view, dim, checked.as_soft(), results.picked)
            return arrays_of(results)
        written = Results(*map(capsule, results))
        _C.tokens_forward(
            call.allocator,
            call.stream,
            view.capsule,
            dim,
            checked.exported,
            checked.vocabulary,
            written,
        )
    return arrays_of(results)
