"""Questions about PyTorch and NumPy that are answered without importing them."""

import sys
from numbers import Real
from typing import Any

_torch: Any = None


def _has_torch() -> bool:
    global _torch
    if _torch is not None:
        return True
    _torch = sys.modules.get("torch")
    return _torch is not None


# What torch.compiler.assume_constant_result sets: the one private name outside base/private.py,
# as it is needed before PyTorch is imported. Without it torch.compile traces sys.modules, and
# raises whenever its own walk through them imports one more.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_eager_torch() -> bool:
    """False under torch.compile, which can't trace a call into C."""
    return _has_torch() and not _torch.compiler.is_dynamo_compiling()


def is_eager() -> bool:
    """The same, but true without PyTorch."""
    return not (_has_torch() and _torch.compiler.is_dynamo_compiling())


def is_tensor(value: object) -> bool:
    return _has_torch() and isinstance(value, _torch.Tensor)


def is_array_scalar(value: Any) -> bool:
    """One real number of NumPy's or ml_dtypes', as a scalar or a 0-d array."""
    if not hasattr(value, "__array_interface__"):
        return False
    return getattr(value, "shape", None) == () and isinstance(value.item(), Real)


def is_traced_scalar(value: Any) -> bool:
    """torch.compile holds a NumPy scalar as a 0-d array."""
    is_array = type(value).__name__ == "ndarray"
    return is_array and _has_torch() and not is_eager_torch() and value.ndim == 0


def is_number(value: object) -> bool:
    if isinstance(value, (float, int)):
        return True
    if value is None or type(value).__name__ == "ndarray" or is_tensor(value):
        return False
    if isinstance(value, Real) or (
        _has_torch() and isinstance(value, (_torch.SymFloat, _torch.SymInt))
    ):
        return True
    return is_array_scalar(value) and not hasattr(value, "__len__")


def fx_tracer(*values: Any) -> Any:
    """That of the first torch.fx proxy among them, if any is one."""
    if is_eager_torch() and _torch.overrides.has_torch_function(values):
        for value in values:
            if isinstance(value, _torch.fx.Proxy):
                return value.tracer
    return None
