"""What is known of array libraries beyond the DLPack protocol."""

import sys
from functools import cache
from operator import methodcaller
from typing import Any

from fusedops import _C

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


@cache
def offer_shortcuts(numpy: Any) -> None:
    """From now on C may take a call on NumPy's arrays whole. It can't view those of bfloat16."""
    dtypes = numpy.float16, None, numpy.float32, numpy.float64, None, None, None, numpy.uint8
    capsule_of = methodcaller("__dlpack__", max_version=(1, 0))
    _C.bind_numpy(numpy.ndarray, capsule_of, numpy.empty, dtypes)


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
