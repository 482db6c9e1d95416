"""What is known of array libraries beyond the DLPack protocol."""

import sys
from typing import Any

FLOATS = ("float16", "bfloat16", "float32", "float64")
# Their arrays never change, but their capsules don't say so.
_IMMUTABLE_LIBRARIES = {"jax", "jaxlib", "tensorflow", "pyarrow"}


def library_of(array: object, *names: str) -> Any:
    """The module whose array this is, or None. Imports nothing."""
    for name in names:
        module = sys.modules.get(name)
        if module and isinstance(array, module.Tensor if name == "torch" else module.ndarray):
            return module
    return None


def is_bfloat16(dtype: Any) -> bool:
    """For a NumPy dtype, which is CuPy's too."""
    return bool(dtype.type.__name__ == "bfloat16")


def numpy_dtype(name: str) -> Any:
    if name != "bfloat16":
        return name
    import ml_dtypes

    return ml_dtypes.bfloat16


def may_be_immutable(array: object, predates_versions: bool) -> bool:
    """For an array whose capsule has no version, and so no flag for being read-only.

    A producer that knows of versions and still gives none is trusted only if it takes assignment.
    """
    kind = type(array)
    if any(base.__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES for base in kind.__mro__):
        return True
    return not predates_versions and not hasattr(kind, "__setitem__")
