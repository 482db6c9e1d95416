"""Arrays that are not PyTorch's: NumPy, CuPy and any other DLPack producer."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from . import _C
from ._arguments import Shape, check_shape, type_name

FLOATS = ("float16", "bfloat16", "float32", "float64")
_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's codes for device memory and managed memory
_LEGACY_STREAM = 1  # DLPack's name for stream 0, which CUDA takes too


@dataclass(frozen=True)
class View:
    capsule: object
    shape: Shape
    dtype: str


def library_of(array: object, *names: str) -> Any:
    """The module whose array this is, or None. Imports nothing."""
    for name in names:
        module = sys.modules.get(name)
        if module and isinstance(array, module.Tensor if name == "torch" else module.ndarray):
            return module
    return None


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")


def _check_is_array(name: str, value: object) -> None:
    if not is_array(value):
        raise TypeError(
            f"{name} is of type {type_name(value)}: expected a tensor or a DLPack array"
        )


class Call:
    """Exports one call's arrays on one stream, and allocates in the kind of the first."""

    def __init__(self, name: str, first: Any, out: Any) -> None:
        _check_is_array(name, first)
        self._name, self._first = name, first
        self._library = library_of(first, "numpy", "cupy")
        device_type, self._device = first.__dlpack_device__()
        self.on_cuda = device_type in _CUDA_DEVICE_TYPES
        self.stream = self._current_stream(first, out) if self.on_cuda else None
        self.allocator: Callable[[object, int], object] | None = (
            self._workspace if self._library else None
        )

    def _current_stream(self, *arrays: object) -> int:
        for array in arrays:
            if cupy := library_of(array, "cupy"):
                return int(cupy.cuda.get_current_stream(self._device).ptr) or _LEGACY_STREAM
            if torch := library_of(array, "torch"):
                return int(torch.cuda.current_stream(self._device).cuda_stream) or _LEGACY_STREAM
        return _LEGACY_STREAM

    def empty(self, shape: Shape, dtype: str) -> Any:
        with self._first.device if self.on_cuda else nullcontext():
            return self._library.empty(shape, dtype)

    def _workspace(self, _like: object, size: int) -> object:
        return self.view("workspace", self.empty((size,), "uint8")).capsule

    def view(self, name: str, array: Any) -> View:
        _check_is_array(name, array)
        if library_of(array, "torch") and (array.requires_grad or array.is_neg()):
            raise RuntimeError(
                f"{name} is a tensor that requires grad or is lazily negated, beside arrays of "
                "another kind: expected a plain tensor"
            )
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(array, masked.MaskedArray):
            raise TypeError(f"{name} is a masked array: expected a plain one, and mask= beside it")
        on_cuda = array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES
        stream = {"stream": self.stream} if on_cuda else {}
        try:
            try:
                capsule = array.__dlpack__(max_version=(1, 0), **stream)
            except TypeError:  # a producer from before DLPack 1.0
                capsule = array.__dlpack__(**stream)
        except BufferError as error:
            raise BufferError(f"{name} can't be shared through DLPack: {error}") from error
        return View(capsule, *_C.describe(capsule))

    def as_floats(self, name: str, array: Any) -> Any:
        """NumPy's and CuPy's integers become float64, as in their own functions."""
        _check_is_array(name, array)
        if library_of(array, "numpy", "cupy"):
            if array.dtype.kind in "biu":
                array = array.astype("float64")
            elif array.dtype.kind != "f":
                raise TypeError(f"{name} has dtype {array.dtype}: expected real numbers")
            elif not array.dtype.isnative or any(step % array.itemsize for step in array.strides):
                array = array.astype(array.dtype.newbyteorder("="))  # DLPack can't describe it
        return array

    def floats(self, name: str, array: Any) -> View:
        view = self.view(name, self.as_floats(name, array))
        if view.dtype not in FLOATS:
            raise TypeError(f"{name} has {getattr(array, 'dtype', view.dtype)}: expected floats")
        return view

    def dtype_name(self, dtype: Any) -> str:
        if self._library:
            name = str(self._library.dtype(dtype))
        else:
            name = getattr(dtype, "__name__", str(dtype))
        if name.rpartition(".")[2] not in FLOATS:
            raise TypeError(f"dtype is {name}: expected one of {', '.join(FLOATS)}")
        return name.rpartition(".")[2]

    @contextmanager
    def result(
        self, name: str, out: Any, shape: Shape, dtype: str, dtype_is_fixed: bool = False
    ) -> Iterator[tuple[Any, object]]:
        """Yields the array to return and its capsule."""
        if out is None:
            if self._library is None:
                raise TypeError(
                    f"{self._name} is of type {type_name(self._first)}, which fusedops can't "
                    "allocate: expected out= with it"
                )
            out = self.empty(shape, dtype)
        view = self.view(name, out)
        check_shape(name, view.shape, shape)
        if view.dtype not in FLOATS or (dtype_is_fixed and view.dtype != dtype):
            given = getattr(out, "dtype", view.dtype)
            raise RuntimeError(f"{name} has dtype {given}: expected {dtype}")
        yield out, view.capsule
        if torch := library_of(out, "torch"):
            torch.autograd.graph.increment_version(out)


def promoted(views: list[View]) -> str:
    """As in PyTorch, 0-d arrays count only when all are."""
    dtypes = {view.dtype for view in views if view.shape} or {view.dtype for view in views}
    if len(dtypes) == 1:
        return dtypes.pop()
    return "float64" if "float64" in dtypes else "float32"
