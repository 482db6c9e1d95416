"""A linear head on NumPy or CuPy arrays, which makes its logits a chunk of tokens at a time."""

import math
from typing import Any

from fusedops import _C
from fusedops._spec.arguments import Shape
from fusedops._spec.chunks import Chunks, aligned_part, padded

from .dlpack import Call
from .libraries import is_bfloat16


def without_unit_dims(shape: Shape) -> Shape:
    """A shape that an array can always take without a copy."""
    return (0,) if 0 in shape else tuple(size for size in shape if size != 1)


def _flattened(states: Any) -> Any:
    """(tokens, hidden), unless that would be a copy. Then it keeps its tokens' dims."""
    shape, hidden = without_unit_dims(states.shape[:-1]), states.shape[-1]
    states = states.reshape(*shape, hidden)
    steps = states.strides
    is_flat = all(steps[d - 1] == steps[d] * shape[d] for d in range(1, len(shape)))
    return states.reshape(math.prod(shape), hidden) if is_flat or not hidden else states


class Head:
    def __init__(
        self, call: Call, library: Any, input: Any, weight: Any, bias: Any, count: int, limit: int
    ) -> None:
        self._call, self._library, self._input, self._bias = call, library, _flattened(input), bias
        classes, hidden = weight.shape
        # NumPy has no product in bfloat16, and would convert the whole weight for one.
        widens = not call.on_cuda and is_bfloat16(input.dtype)
        self._dtype = dtype = library.dtype("float32") if widens else input.dtype
        pitch = padded(classes, dtype.itemsize)
        gathered = hidden * input.itemsize * widens
        self.chunks = Chunks(count, (pitch + hidden) * dtype.itemsize + gathered, limit)
        self._buffer = call.empty((self.chunks.size, pitch), dtype.name)
        is_dense = weight.flags.c_contiguous or weight.flags.f_contiguous
        if call.on_cuda:
            self._scratch = call.empty((self.chunks.cublas_bytes,), "uint8")
            weight = weight if is_dense else library.ascontiguousarray(weight)
        self._weight = weight
        self._needs_copies = widens or not is_dense

    def _states(self, taken: Any) -> Any:
        library, input = self._library, self._input
        if input.ndim > 2:
            rows = library.arange(taken.start, taken.stop) if isinstance(taken, slice) else taken
            # By hand, since CuPy's unravel_index waits for the device.
            shape = input.shape[:-1]
            taken = tuple(rows // math.prod(shape[d + 1 :]) % size for d, size in enumerate(shape))
        return library.ascontiguousarray(input[taken], self._dtype)

    def logits(self, taken: Any) -> Any:
        """Of a slice or an array of the flattened tokens. The next call writes over them."""
        states = self._states(taken)
        logits = self._buffer[: len(states), : len(self._weight)]
        if self._weight.size == 0:
            logits[...] = 0 if self._bias is None else self._bias
        elif self._call.on_cuda:
            self._multiply_on_cuda(states, logits)
        else:
            self._multiply_on_cpu(states, logits)
        return logits

    def _multiply_on_cpu(self, states: Any, logits: Any) -> None:
        numpy, weight = self._library, self._weight
        if self._needs_copies:  # of a few classes at a time, in the room that cuBLAS would have
            step = self.chunks.cublas_bytes // (weight.shape[1] * self._dtype.itemsize) or 1
            for start in range(0, len(weight), step):
                part = slice(start, start + step)
                right = numpy.ascontiguousarray(weight[part], self._dtype).T
                numpy.matmul(states, right, out=logits[:, part])
                del right
        else:
            numpy.matmul(states, weight.T, out=logits)
        if self._bias is not None:
            logits += self._bias

    def _multiply_on_cuda(self, states: Any, logits: Any) -> None:
        call, classes = self._call, logits.shape[1]
        whole = aligned_part(classes, logits.itemsize)
        for part in (slice(0, whole), slice(whole, None))[: 1 + (whole < classes)]:
            bias = None if self._bias is None else self._bias[part].copy()
            arrays = states, self._weight[part].T, bias, logits[:, part], self._scratch
            given: list[Any] = [
                None if each is None else call.view_own("", each).capsule for each in arrays
            ]
            _C.product(None, call.stream, *given, False, False)  # type: ignore[call-arg]
