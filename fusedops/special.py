"""`scipy.special`'s logsumexp, softmax and log_softmax, with SciPy's arguments and results.

They take tensors, CuPy arrays and whatever `numpy.asarray` takes, and need no SciPy.
"""

import math
from typing import Any

from . import _C
from ._api import fx as _fx
from ._api import slices as _slices
from ._arrays import special as _arrays
from ._spec import formulas as _formulas
from ._spec import special as _spec
from ._spec.frameworks import fx_tracer, is_eager, is_tensor

__all__ = ["log_softmax", "logsumexp", "softmax"]


def _front_end(first: object, second: object = None) -> Any:
    if not (is_tensor(first) or is_tensor(second)):
        return _arrays
    import fusedops._torch.special as tensors

    return tensors


def _finished(result: Any) -> Any:
    """NumPy makes a scalar of it, and the others leave it as it is."""
    return result[()] if result.ndim == 0 else result


def _logs_and_signs(
    front_end: Any, a: Any, b: Any, axes: list[int], keepdims: bool, with_signs: bool
) -> Any:
    if b is None and not with_signs and front_end.has_kernel(a):
        return _slices.logsumexp(a, axes, keepdims), None
    if b is None and front_end.has_kernel(a):
        a, b = front_end.operands(a, 1)
    found = _C.try_weighted_logsumexp(a, b, axes, keepdims, with_signs) if is_eager() else None
    return found or front_end.weighted_logsumexp(a, b, axes, keepdims, with_signs)


def logsumexp(
    a: Any,
    axis: int | tuple[int, ...] | None = None,
    b: Any = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """log(sum(b * exp(a))) over `axis`, which is all axes by default.

    `b` broadcasts against `a`. It may be negative, and a weight of 0 removes its entry, even an
    infinity or a NaN. A negative sum gives NaN, unless `return_sign` asks for the pair of the log
    of its magnitude and its sign.

    >>> import fusedops
    >>> print(fusedops.special.logsumexp([1000, 1000]).round(3))
    1000.693
    >>> log, sign = fusedops.special.logsumexp([0, 0], b=[1, -3], return_sign=True)
    >>> print(log.round(3), sign)
    0.693 -1.0
    """
    if tracer := fx_tracer(a, axis, b, keepdims, return_sign):
        return _fx.record(tracer, logsumexp, locals())
    front_end = _front_end(a, b)
    a, b = front_end.operands(a, b)
    shape = _spec.shape_of(a, b)
    if not shape:
        a, shape = a[None], (1,)
    axes = _spec.axes_of(axis, len(shape), front_end.axis_error)
    if not axes:  # each entry is a slice
        a, b, axes, keepdims = a[..., None], b if b is None else b[..., None], [len(shape)], False
    logs, signs = _logs_and_signs(front_end, a, b, axes, bool(keepdims), bool(return_sign))
    if not return_sign:
        return _finished(logs)
    return _finished(logs), _finished(signs - 1 if 0 in shape else signs)  # SciPy's, for no entries


def _along(front_end: Any, x: Any, axis: int, log: bool) -> Any:
    if not front_end.has_kernel(x):
        return front_end.by_formula(_formulas.softmax, x, axis, log)
    if not log:
        return _slices.softmax(x, axis)
    return front_end.with_infinities(_slices.log_softmax(x, axis), x, axis, _slices.logsumexp)


def _normalised(x: Any, axis: Any, log: bool) -> Any:
    front_end = _front_end(x)
    x = front_end.operand(x)
    axes = _spec.axes_of(axis, max(x.ndim, 1), front_end.axis_error)[: x.ndim]
    if not axes:
        return _finished(_along(front_end, x[..., None], x.ndim, log)[..., 0])
    first, end = axes[0], axes[0] + len(axes)
    if len(axes) == 1:
        return _along(front_end, x, first, log)
    # The kernels take one axis. For neighbouring axes of a dense array, all this makes only views.
    xp, together = front_end.namespace(x), tuple(range(first, end))
    are_apart = axes[-1] >= end
    if are_apart:
        x = xp.moveaxis(x, tuple(axes), together)
    merged = x.reshape((*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))
    result = _along(front_end, merged, first, log).reshape(x.shape)
    return xp.moveaxis(result, together, tuple(axes)) if are_apart else result


def softmax(x: Any, axis: int | tuple[int, ...] | None = None) -> Any:
    """exp(x) over its sum along `axis`, which is all axes by default.

    >>> import fusedops
    >>> fusedops.special.softmax([[1, 1], [1, 1]]).tolist()
    [[0.25, 0.25], [0.25, 0.25]]
    """
    if tracer := fx_tracer(x, axis):
        return _fx.record(tracer, softmax, locals())
    return _normalised(x, axis, log=False)


def log_softmax(x: Any, axis: int | tuple[int, ...] | None = None) -> Any:
    """The log of `softmax`, which stays finite where that is too small to hold.

    >>> import fusedops
    >>> fusedops.special.log_softmax([0, -2000]).tolist()
    [0.0, -2000.0]
    """
    if tracer := fx_tracer(x, axis):
        return _fx.record(tracer, log_softmax, locals())
    return _normalised(x, axis, log=True)
