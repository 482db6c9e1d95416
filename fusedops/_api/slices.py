"""The public logsumexp, softmax and log_softmax."""

from typing import Any, TypeVar

from fusedops import _C
from fusedops._spec.frameworks import fx_tracer, is_eager
from fusedops._spec.slices import LOG_SOFTMAX, LOGSUMEXP, SOFTMAX

from . import fx
from .front_ends import front_end_of
from .public import REQUIRED, public

Array = TypeVar("Array")


def _chosen_dim(dim: Any, axis: Any) -> Any:
    if dim is REQUIRED and axis is None:
        raise TypeError("dim is missing: expected the dim to reduce over")
    if dim is not REQUIRED and axis is not None:
        raise TypeError("dim and axis are both given: expected one of them")
    return axis if dim is REQUIRED else dim


@public
def logsumexp(
    input: Array,
    dim: int | tuple[int, ...] | list[int] = REQUIRED,
    keepdim: bool = False,
    *,
    scale: Any = None,
    bias: Any = None,
    mask: Any = None,
    dtype: Any = None,
    out: Any = None,
    axis: int | tuple[int, ...] | list[int] | None = None,
    keepdims: bool | None = None,
) -> Array:
    """log(sum(exp(input * scale + bias))) over `dim`, on the entries where `mask` is true.

    `scale` is a number or an array. The arrays broadcast against each other, and `dim` counts in
    the broadcast shape. `dtype` is the result's. `axis` and `keepdims` are other spellings of
    `dim` and `keepdim`. A slice with no entries gives -inf and a zero gradient.

    >>> import torch, fusedops
    >>> x = torch.tensor([[0.0, 0.0], [1000.0, 1000.0]])
    >>> fusedops.logsumexp(x, 1)
    tensor([6.9315e-01, 1.0007e+03])
    >>> fusedops.logsumexp(x, 1, mask=torch.tensor([True, False]))
    tensor([   0., 1000.])
    """
    dims, kept = dim, keepdim
    if dim is REQUIRED or axis is not None:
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
    dim: int = REQUIRED,
    dtype: Any = None,
    *,
    scale: Any = None,
    bias: Any = None,
    mask: Any = None,
    out: Any = None,
    axis: int | None = None,
) -> Array:
    """The softmax of input * scale + bias along `dim`, on the entries where `mask` is true.

    The options are those of `logsumexp`. A masked-out entry gives 0. `out` may be `input`.

    >>> import torch, fusedops
    >>> x = torch.tensor([1.0, 2.0, 3.0])
    >>> fusedops.softmax(x, 0, scale=0.5, mask=x < 3)
    tensor([0.3775, 0.6225, 0.0000])
    """
    result: Array | None = None
    if out is None and is_eager():
        along = dim if axis is None else _chosen_dim(dim, axis)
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
    dim: int = REQUIRED,
    dtype: Any = None,
    *,
    scale: Any = None,
    bias: Any = None,
    mask: Any = None,
    out: Any = None,
    axis: int | None = None,
) -> Array:
    """The log of `softmax`, exact for large inputs too. A masked-out entry gives -inf.

    >>> import torch, fusedops
    >>> fusedops.log_softmax(torch.tensor([1000.0, 1000.0]), 0)
    tensor([-0.6931, -0.6931])
    """
    result: Array | None = None
    if out is None and is_eager():
        along = dim if axis is None else _chosen_dim(dim, axis)
        result = _C.try_log_softmax(input, scale, bias, mask, along, False, dtype)
    if result is None:
        if tracer := fx_tracer(input, dim, axis, scale, bias, mask, dtype, out):
            return fx.record(tracer, log_softmax, locals())  # type: ignore[no-any-return]
        result = front_end_of(input).over_slices(
            LOG_SOFTMAX, input, _chosen_dim(dim, axis), False, scale, bias, mask, dtype, out
        )
    return result
