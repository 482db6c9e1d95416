"""The public logsumexp, softmax and log_softmax."""

from typing import Any, TypeVar

from fusedops import _C
from fusedops._spec.frameworks import fx_tracer, is_eager
from fusedops._spec.slices import LOG_SOFTMAX, LOGSUMEXP, SOFTMAX

from . import fx
from .front_ends import front_end_of
from .public import public

Array = TypeVar("Array")


class _Required:
    """The default of an argument that has a second spelling."""

    def __repr__(self) -> str:
        return "<required>"


_REQUIRED: Any = _Required()


def _chosen_dim(dim: Any, axis: Any) -> Any:
    if dim is _REQUIRED and axis is _REQUIRED:
        raise TypeError("dim is missing: expected the dim to reduce over")
    if dim is not _REQUIRED and axis is not _REQUIRED:
        raise TypeError("dim and axis are both given: expected one of them")
    return axis if dim is _REQUIRED else dim


@public
def logsumexp(
    input: Array,
    dim: int | tuple[int, ...] | list[int] = _REQUIRED,
    keepdim: bool = False,
    *,
    scale: Any = None,
    bias: Any = None,
    mask: Any = None,
    dtype: Any = None,
    out: Any = None,
    axis: int | tuple[int, ...] | list[int] = _REQUIRED,
    keepdims: bool | None = None,
) -> Array:
    """log(sum(exp(input * scale + bias))) over `dim`, on the entries where `mask` is true.

    `scale` is a number or an array. The arrays broadcast against each other, and `dim` counts in
    the broadcast shape. `dtype` is the result's. `axis` and `keepdims` are other spellings of
    `dim` and `keepdim`. A slice with no entries gives -inf and a zero gradient.
    """
    dims, kept = dim, keepdim
    if dim is _REQUIRED or axis is not _REQUIRED:
        dims = _chosen_dim(dim, axis)
    if keepdims is not None:
        if keepdim is not False and not fx_tracer(keepdim, keepdims):
            raise TypeError("keepdim and keepdims are both given: expected one of them")
        kept = keepdims
    result: Array | None = None
    if out is None and is_eager():
        result = _C.try_logsumexp(input, scale, bias, mask, dims, kept, dtype)
    if result is None:
        if tracer := fx_tracer(input, dims, kept, scale, bias, mask, dtype, out):
            return fx.record(tracer, logsumexp, locals())  # type: ignore[no-any-return]
        result = front_end_of(input).over_slices(
            LOGSUMEXP, input, dims, kept, scale, bias, mask, dtype, out
        )
    return result


@public
def softmax(
    input: Array,
    dim: int = _REQUIRED,
    dtype: Any = None,
    *,
    scale: Any = None,
    bias: Any = None,
    mask: Any = None,
    out: Any = None,
    axis: int = _REQUIRED,
) -> Array:
    """The softmax of input * scale + bias along `dim`, on the entries where `mask` is true.

    The options are those of `logsumexp`. A masked-out entry gives 0. `out` may be `input`.
    """
    result: Array | None = None
    if out is None and is_eager():
        along = dim if axis is _REQUIRED else _chosen_dim(dim, axis)
        result = _C.try_softmax(input, scale, bias, mask, along, False, dtype)
    if result is None:
        if tracer := fx_tracer(input, dim, axis, scale, bias, mask, dtype, out):
            return fx.record(tracer, softmax, locals())  # type: ignore[no-any-return]
        result = front_end_of(input).over_slices(
            SOFTMAX, input, _chosen_dim(dim, axis), False, scale, bias, mask, dtype, out
        )
    return result


@public
def log_softmax(
    input: Array,
    dim: int = _REQUIRED,
    dtype: Any = None,
    *,
    scale: Any = None,
    bias: Any = None,
    mask: Any = None,
    out: Any = None,
    axis: int = _REQUIRED,
) -> Array:
    """The log of `softmax`, exact for large inputs too. A masked-out entry gives -inf."""
    result: Array | None = None
    if out is None and is_eager():
        along = dim if axis is _REQUIRED else _chosen_dim(dim, axis)
        result = _C.try_log_softmax(input, scale, bias, mask, along, False, dtype)
    if result is None:
        if tracer := fx_tracer(input, dim, axis, scale, bias, mask, dtype, out):
            return fx.record(tracer, log_softmax, locals())  # type: ignore[no-any-return]
        result = front_end_of(input).over_slices(
            LOG_SOFTMAX, input, _chosen_dim(dim, axis), False, scale, bias, mask, dtype, out
        )
    return result
