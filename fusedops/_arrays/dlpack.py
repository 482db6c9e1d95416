"""Arrays that are not PyTorch's: NumPy, CuPy and any other DLPack producer."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fusedops import _C
from fusedops._spec.arguments import Shape, check_shape, type_name
from fusedops._spec.dialect import Dialect

from . import in_flight
from .libraries import (
    FLOATS,
    is_bfloat16,
    library_of,
    may_be_immutable,
    numpy_dtype,
    offer_shortcuts,
)

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's codes for device memory and managed memory
_UNKNOWN_DTYPE = "another dtype"  # as _C.describe has it
_LEGACY_STREAM = 1  # DLPack's name for stream 0, which CUDA takes too


DIALECT = Dialect(
    boolean="bool",
    float32="float32",
    float64="float64",
    promote=lambda *dtypes: "float64" if "float64" in dtypes else "float32",
    complex_dtypes=(),
    index_dtypes=("int32", "int64"),
    index_dtypes_in_words="int64 or int32",
    probability_dtypes=FLOATS,
    takes_batch_of_one=False,
    widens_results=True,
)


class View(NamedTuple):
    array: Any
    capsule: object
    predates_versions: bool  # its producer does
    shape: Shape
    dtype: str
    span: in_flight.Span
    is_versioned: bool


def capsule(view: View | None) -> object:
    return None if view is None else view.capsule


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")


def _check_is_array(name: str, value: object) -> None:
    if not is_array(value):
        raise TypeError(
            f"{name} is of type {type_name(value)}: expected a tensor or a DLPack array"
        )


class _Exported:
    """A capsule as a producer, for a library's from_dlpack."""

    def __init__(self, view: View) -> None:
        self._capsule, self.__dlpack_device__ = view.capsule, view.array.__dlpack_device__

    def __dlpack__(self, **_: object) -> object:
        return self._capsule


class Call:
    """Exports one call's arrays on one stream, and allocates results in the kind of the first.

    Kernels are launched inside its `with` block, whose end hands the arrays to `in_flight`.
    """

    def __init__(self, name: str, first: Any, out: Any) -> None:
        _check_is_array(name, first)
        self._name, self._first = name, first
        self._library = library_of(first, "numpy", "cupy")
        if self._library and self._library.__name__ == "numpy":
            offer_shortcuts(self._library)
        device_type, self._device = first.__dlpack_device__()
        self.on_cuda = device_type in _CUDA_DEVICE_TYPES
        # Gives the stream, and the memory for temporaries.
        self._scratch_library = self._library
        if self.on_cuda and not self._library:
            self._scratch_library = library_of(out, "cupy", "torch")
        self.stream = self._current_stream() if self.on_cuda else None
        self._held: list[object] = []
        self._spans: set[in_flight.Span] = set()
        self._written_tensors: list[Any] = []

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        # After a failure too, since earlier launches may be under way.
        if self.stream and self._held and _C.CUDA_ARCHITECTURES:
            try:
                in_flight.hold(self._device, self.stream, self._spans, self._held)
            except RuntimeError:
                if failure is None:  # else the first error says more
                    raise
        if self._written_tensors and failure is None:
            sys.modules["torch"].autograd.graph.increment_version(self._written_tensors)

    def _current_stream(self) -> int:
        library = self._scratch_library
        if library is None or library.__name__ == "numpy":
            return _LEGACY_STREAM
        if library.__name__ == "torch":
            return int(library.cuda.current_stream(self._device).cuda_stream) or _LEGACY_STREAM
        return int(library.cuda.get_current_stream(self._device).ptr) or _LEGACY_STREAM

    @property
    def allocator(self) -> Callable[[object, int], object] | None:
        # Not stored: that would be a cycle, which keeps the arrays until the collector runs.
        return self._workspace if self._scratch_library else None

    def _workspace(self, _like: object, size: int) -> object:
        return self.view_own("workspace", self.empty((size,), "uint8")).capsule

    def empty(self, shape: Shape, dtype: str) -> Any:
        library = self._scratch_library
        if library.__name__ == "numpy":
            return library.empty(shape, numpy_dtype(dtype))
        if library.__name__ == "torch":
            return library.empty(shape, dtype=getattr(library, dtype), device=self._device)
        with library.cuda.Device(self._device):
            return library.empty(shape, numpy_dtype(dtype))

    def number(self, name: str, value: float, dtype: str) -> View:
        """As a 0-d array on this call's device."""
        if not self.on_cuda:
            import numpy

            return self.view_own(name, numpy.array(value, dtype))
        if self._scratch_library is None:
            raise TypeError(
                f"{name} is a number, for which fusedops can't allocate beside these arrays: "
                f"expected an array, or {self._writable_kind()} as out="
            )
        array = self.empty((), dtype)
        if library_of(array, "torch"):
            array.fill_(value)
        else:
            with array.device:
                array.fill(value)
        return self.view_own(name, array)

    def view_own(self, name: str, array: Any) -> View:
        """For an array that this call allocated, whose memory is ordered on its stream."""
        on_cuda = array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES
        stream = {"stream": self.stream} if on_cuda else {}
        as_bits = (
            library_of(array, "numpy", "cupy") and is_bfloat16(array.dtype) and array.dtype.isnative
        )
        source = array.view("uint16") if as_bits else array
        try:
            try:
                exported, is_old = source.__dlpack__(max_version=(1, 0), **stream), False
            except TypeError:  # a producer from before DLPack 1.0
                exported, is_old = source.__dlpack__(**stream), True
        except BufferError as error:
            raise BufferError(f"{name} can't be shared through DLPack: {error}") from error
        if as_bits:
            _C.label_as_bfloat16(exported)
        return View(array, exported, is_old, *_C.describe(exported))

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
        view = self.view_own(name, array)
        if view.dtype == _UNKNOWN_DTYPE:  # for errors to name
            view = view._replace(dtype=str(getattr(array, "dtype", view.dtype)))
        if self.on_cuda:
            # The capsule too: it alone keeps a JAX array's memory after a delete().
            self._held.append(view)
            self._spans.add(view.span)
        return view

    def converted(self, array: Any, dtype: Any) -> Any:
        """For NumPy and CuPy. CuPy's conversion is a kernel too, which `array` must outlive."""
        if library_of(array, "cupy"):
            self._held.append(array)
            self._spans.add((array.data.ptr, array.nbytes))
        return array.astype(dtype)

    def adopted(self, name: str, array: Any) -> Any:
        """The same memory as an array of the library that `use_library_of` found."""
        if library_of(array, self._library.__name__):
            return array
        view = self.view(name, array)
        if view.dtype != "bfloat16":
            return self._library.from_dlpack(array)
        bits = self.view_own(name, array)
        _C.label_as_uint16(bits.capsule)
        return self._library.from_dlpack(_Exported(bits)).view(numpy_dtype("bfloat16"))

    def use_library_of(self, out: Any, purpose: str = "logits") -> Any:
        """NumPy or CuPy, for a call that needs one: that of the first array, or else of `out`."""
        library = self._library or library_of(out, "cupy" if self.on_cuda else "numpy")
        if library is None:
            kind = "CuPy" if self.on_cuda else "NumPy"
            raise TypeError(
                f"{self._name} is of type {type_name(self._first)}, for which fusedops can't "
                f"allocate {purpose}: expected a {kind} array as out="
            )
        self._library = self._scratch_library = library
        return library

    def as_floats(self, name: str, array: Any) -> Any:
        """NumPy's and CuPy's integers become float64, as in their own functions."""
        _check_is_array(name, array)
        if library_of(array, "numpy", "cupy"):
            if array.dtype.kind in "biu":
                array = self.converted(array, "float64")
            elif array.dtype.kind != "f" and not is_bfloat16(array.dtype):
                raise TypeError(f"{name} has dtype {array.dtype}: expected real numbers")
            elif not array.dtype.isnative or any(step % array.itemsize for step in array.strides):
                # DLPack can't describe it.
                array = self.converted(array, array.dtype.newbyteorder("="))
        return array

    def floats(self, name: str, array: Any) -> View:
        view = self.view(name, self.as_floats(name, array))
        if view.dtype not in FLOATS:
            raise TypeError(f"{name} has {getattr(array, 'dtype', view.dtype)}: expected floats")
        return view

    def not_a_number(self, name: str, array: Any) -> View:
        """As `floats`, for an argument that could have been a number."""
        if not is_array(array):
            raise TypeError(f"{name} is of type {type_name(array)}: expected a number or an array")
        return self.floats(name, array)

    def dtype_name(self, dtype: Any) -> str:
        if isinstance(dtype, str) and dtype in FLOATS:
            return dtype
        if not self._library:
            name = getattr(dtype, "__name__", str(dtype))
        else:
            try:
                name = str(self._library.dtype(dtype))
            except (TypeError, ValueError, SyntaxError):
                raise TypeError(
                    f"dtype is {dtype!r}, which is not a NumPy dtype: "
                    f"expected one of {', '.join(map(repr, FLOATS))}"
                ) from None
        if name.rpartition(".")[2] not in FLOATS:
            raise TypeError(f"dtype is {name}: expected one of {', '.join(FLOATS)}")
        return name.rpartition(".")[2]

    def _writable_kind(self) -> str:
        return "a CuPy array or a tensor" if self.on_cuda else "a NumPy array or a tensor"

    def result(
        self, name: str, out: Any, shape: Shape, dtype: str, dtype_is_fixed: bool = False
    ) -> View:
        """`out`, checked, or a new array."""
        if out is None:
            if self._library is None:
                raise TypeError(
                    f"{self._name} is of type {type_name(self._first)}, which fusedops can't "
                    f"allocate: expected out= with {self._writable_kind()}, of shape {list(shape)}"
                )
            return self.view_own(name, self.empty(shape, dtype))
        view = self.view(name, out)
        if not view.is_versioned and may_be_immutable(out, view.predates_versions):
            raise RuntimeError(
                f"{name} is of type {type_name(out)}, which is immutable or can't say that it is "
                f"writable: expected {self._writable_kind()}"
            )
        check_shape(name, view.shape, shape)
        if view.dtype not in FLOATS or (dtype_is_fixed and view.dtype != dtype):
            given = getattr(out, "dtype", view.dtype)
            raise RuntimeError(f"{name} has dtype {given}: expected {dtype}")
        if library_of(out, "torch"):
            self._written_tensors.append(out)
        return view
