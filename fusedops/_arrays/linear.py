"""A linear head on NumPy or CuPy arrays, which makes its logits a chunk of tokens at a time."""

import math
from typing import Any

from fusedops import _C
from fusedops._spec import token_shapes as _token_shapes
from fusedops._spec.chunks import Chunks, aligned_part, padded
from fusedops._spec.tokens import PARTIAL, PARTIAL_FIELDS, Tokens, index_name

from .dlpack import Call
from .libraries import is_bfloat16
from .tokens import TokenCall, arrays_of, first_out, with_scalar_as_number, without_unit_dims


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


def _checked_head(call: Call, input: Any, linear_weight: Any, bias: Any) -> tuple[Any, Any, Any]:
    def taken(name: str, array: Any) -> Any:
        array = call.as_floats(name, call.adopted(name, array))
        if call.on_cuda:
            call.view(name, array)  # holds it
        return array

    input, linear_weight = taken("input", input), taken("linear_weight", linear_weight)
    bias = None if bias is None else taken("linear_bias", bias)
    _token_shapes.check_head(input.shape, linear_weight.shape, None if bias is None else bias.shape)
    for name, array in (("linear_weight", linear_weight), ("linear_bias", bias)):
        if array is not None and array.dtype != input.dtype:
            raise RuntimeError(f"{name} has dtype {array.dtype}: expected {input.dtype}, as input")
    return input, linear_weight, bias


def from_head(
    input: Any,
    linear_weight: Any,
    bias: Any,
    limit: int,
    tokens: Tokens,
    dtype: Any,
    check_targets: bool,
    skip_ignored: bool,
    out: Any,
) -> Any:
    with Call("input", input, first_out(out)) as call:
        library = call.use_library_of(first_out(out))
        input, linear_weight, bias = _checked_head(call, input, linear_weight, bias)
        tokens = with_scalar_as_number(tokens)
        named = zip((index_name(tokens.form), "weight", "scale"), tokens[:3], strict=True)
        arrays = [None if each is None else call.adopted(name, each) for name, each in named]
        tokens = Tokens._make([*arrays, *tokens[3:]])
        shape = input.shape[:-1]
        checked = TokenCall(call, tokens, shape, len(linear_weight))
        if check_targets:
            checked.check_targets()
        input_dtype = input.dtype.name
        wanted = input_dtype if dtype is None else call.dtype_name(dtype)
        results = checked.results(input_dtype, wanted, dtype is not None, out)

        count = math.prod(shape)
        index, weight, scale = checked.tokens[:3]
        index = index.reshape(count, *index.shape[len(shape) :])
        rows = library.flatnonzero(index != tokens.ignore_index) if skip_ignored else None
        counted = count if rows is None else len(rows)
        head = Head(call, library, input, linear_weight, bias, counted, limit)
        stats_dtype = checked.stats_dtype(input_dtype, results[0].dtype)
        partial = call.empty((PARTIAL_FIELDS + checked.picks, count), stats_dtype)
        for chunk in head.chunks:
            taken = chunk if rows is None else rows[chunk]
            logits = call.view_own("logits", head.logits(taken))
            own = Tokens(
                index[taken], weight, None if scale is None else scale.ravel()[taken], *tokens[3:]
            )
            part = call.view_own("stats", call.empty((len(partial), logits.shape[0]), stats_dtype))
            checked.run(PARTIAL, logits, 1, own, None, None, None, part)
            partial[:, taken] = part.array
        checked.finish(partial, results)
    return arrays_of(results)
