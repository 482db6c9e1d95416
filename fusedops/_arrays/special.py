"""fusedops.special on CuPy's arrays, and on whatever numpy.asarray takes."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from fusedops import _C
from fusedops._spec import formulas
from fusedops._spec.arguments import reduced_shape
from fusedops._spec.special import is_python_number, shape_of

from .dlpack import DIALECT, Call, capsule
from .libraries import is_bfloat16, library_of


def namespace(array: object) -> Any:
    import numpy

    return library_of(array, "cupy") or numpy


def axis_error(message: str) -> Exception:
    from numpy.exceptions import AxisError

    return AxisError(message)


def has_kernel(array: Any) -> bool:
    return array.dtype.char in "efd" or is_bfloat16(array.dtype)


def _on_device_of(array: Any) -> Any:
    return array.device if library_of(array, "cupy") else nullcontext()


def _is_ready(value: Any) -> bool:
    """For the usual small call, whose time is mostly Python's."""
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and has_kernel(value)


def _numbers(xp: Any, name: str, value: Any) -> Any:
    array = xp.asarray(value)
    if array.dtype.kind not in "biufc" and not is_bfloat16(array.dtype):
        raise TypeError(f"{name} has dtype {array.dtype}: expected numbers")
    return array


def _inexact(xp: Any, name: str, value: Any) -> Any:
    array = _numbers(xp, name, value)
    return array.astype("float64") if array.dtype.kind in "biu" else array


def _number_beside(xp: Any, number: complex, array: Any) -> Any:
    dtype = xp.promote_types(array.dtype, "complex64") if type(number) is complex else array.dtype
    return xp.full((), number, dtype)


def _promoted(xp: Any, a: Any, b: Any) -> tuple[Any, Any]:
    if is_python_number(b):
        a = _inexact(xp, "a", a)
        b = _number_beside(xp, b, a)
    elif is_python_number(a):
        b = _inexact(xp, "b", b)
        a = _number_beside(xp, a, b)
    a, b = _numbers(xp, "a", a), _numbers(xp, "b", b)
    if has_kernel(a) and has_kernel(b):  # which reads each as it is
        return a, b
    dtype = xp.promote_types(a.dtype, b.dtype)
    dtype = "float64" if dtype.kind in "biu" else dtype
    return a.astype(dtype, copy=False), b.astype(dtype, copy=False)


def operands(a: Any, b: Any) -> tuple[Any, Any]:
    """logsumexp's, as arrays of one library. Both have a kernel, or both have one dtype."""
    if _is_ready(a) and (b is None or _is_ready(b)):
        return a, b
    leader = b if library_of(b, "cupy") and not library_of(a, "cupy") else a
    xp = namespace(leader)
    with _on_device_of(leader):
        return (_inexact(xp, "a", a), None) if b is None else _promoted(xp, a, b)


def operand(x: Any) -> Any:
    """A softmax's. Integers take the dtype that NumPy's exp gives them."""
    if _is_ready(x):
        return x
    xp = namespace(x)
    with _on_device_of(x):
        x = _numbers(xp, "x", x)
        return x.astype(xp.promote_types(x.dtype, "float16")) if x.dtype.kind in "biu" else x


def by_formula(formula: Callable[..., Any], first: Any, *others: Any) -> Any:
    import numpy

    with _on_device_of(first), numpy.errstate(all="ignore"):
        return formula(namespace(first), first, *others)


def weighted_logsumexp(
    a: Any, b: Any, axes: list[int], keepdims: bool, with_signs: bool
) -> tuple[Any, Any]:
    if not has_kernel(a):
        return by_formula(formulas.logsumexp, a, b, axes, keepdims, with_signs)  # type: ignore[no-any-return]
    shape = reduced_shape(shape_of(a, b), axes, keepdims)
    with Call("a", a, None) as call:
        a, b = call.floats("a", a), call.floats("b", b)
        dtype = a.dtype if a.dtype == b.dtype else DIALECT.promote(a.dtype, b.dtype)
        logs = call.result("the result", None, shape, dtype)
        signs = call.result("the signs", None, shape, dtype) if with_signs else None
        written = None, capsule(signs), logs.capsule
        _C.weighted_logsumexp(call.allocator, call.stream, a.capsule, b.capsule, axes, *written)
    return logs.array, signs.array if signs else None


def with_infinities(logs: Any, x: Any, axis: int, logsumexp: Callable[..., Any]) -> Any:
    """Beside +inf SciPy's log_softmax is -inf, where the kernels make the whole slice NaN.

    A CuPy array stays as it is, since looking would wait for the device.
    """
    xp = library_of(x, "numpy")
    if xp and xp.isnan(logs[(*[slice(None)] * axis, slice(1))]).any():
        with xp.errstate(invalid="ignore"):
            xp.subtract(x, logsumexp(x, axis, True), out=logs, where=xp.isnan(logs))
    return logs
