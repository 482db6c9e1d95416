"""The loop over chunks of tokens that every pass of a linear operator is, on any back end."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._spec.chunks import Chunks, padded
from fusedops._spec.tokens import Tokens, is_loss
from fusedops._torch.base.composed import working_dtype

from .products import SUMMED_ROWS, add_rows, is_dense
from .projection import Projection

# A bf16 sum has 1.7 times the error of one rounding at 4 chunks, 2.1 at 8 and 5.2 at 64.
_MOST_CHUNKS_SUMMED_IN_BF16 = 6


class Head(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    rows: Tensor | None  # the tokens to take, numbered flat; None for all
    dtype: torch.dtype  # of the products
    workspace_bytes: int

    @property
    def taken(self) -> int:
        return math.prod(self.input.shape[:-1]) if self.rows is None else self.rows.shape[0]


def product_dtype(wanted: torch.dtype, head: Head) -> torch.dtype:
    """The nearest to `wanted` that a product can write."""
    return wanted if wanted == head.dtype else torch.float32


def _flat_view(input: Tensor) -> Tensor | None:
    dims = [pair for pair in zip(input.shape[:-1], input.stride(), strict=False) if pair[0] != 1]
    if input.numel() and any([a[1] != b[0] * b[1] for a, b in itertools.pairwise(dims)]):
        return None
    return input.view(math.prod(input.shape[:-1]), input.shape[-1])


def _gathered(input: Tensor, rows: Tensor) -> Tensor:
    input = input.squeeze([d for d in range(1, input.ndim - 1) if input.shape[d] == 1])
    if input.ndim == 2:
        return input.index_select(0, rows)
    places = []
    for size in input.shape[-2:0:-1]:
        places.append(rows % size)
        rows = rows // size
    return input[(rows, *places[::-1])]


def _buffers(head: Head, tokens: Tokens, gradients: Sequence[Tensor | None]) -> int:
    """With several indices, the kernel reads some logits after their gradients are written."""
    picks = math.prod(tokens.indices.shape[head.input.ndim - 1 :])
    return 2 if picks > 1 and any([each is not None for each in gradients]) else 1


def bytes_a_token(head: Head, tokens: Tokens, gradients: Sequence[Tensor | None]) -> int:
    (classes, hidden), size = head.weight.shape, head.dtype.itemsize
    of_input, _, of_bias = gradients
    needed = _buffers(head, tokens, gradients) * padded(classes, size) + padded(hidden, size)
    needed *= size
    if head.rows is not None or _flat_view(head.input) is None:
        needed += hidden * head.input.itemsize
    if of_input is not None:
        is_converted = of_input.dtype != product_dtype(of_input.dtype, head)
        if head.rows is not None or is_converted:
            needed += hidden * (max(size, 4) + is_converted * of_input.itemsize)
    if of_bias is not None:
        needed += classes * max(size, 4) // SUMMED_ROWS
    return needed


def plan(head: Head, tokens: Tokens, gradients: Sequence[Tensor | None]) -> Chunks:
    needed, limit = bytes_a_token(head, tokens, gradients), head.workspace_bytes
    # One rank must not fail alone. Forward reports too little workspace through the exchange.
    return Chunks(head.taken, needed, limit if tokens.group is None else max(limit, needed))


class ChunkLoop:
    """Makes each chunk's logits, hands them to a kernel, and takes on the gradient that it leaves.

    `gradients` are those of the input, the weight and the bias to fill: contiguous, or None.
    """

    def __init__(self, head: Head, tokens: Tokens, gradients: Sequence[Tensor | None]) -> None:
        self._head, self._gradients = head, gradients
        self._differentiates = any([each is not None for each in gradients])
        self._token_dims = head.input.ndim - 1
        self._all = math.prod(head.input.shape[:-1])
        self.chunks, self._apart = (
            plan(head, tokens, gradients),
            _buffers(head, tokens, gradients) > 1,
        )
        index, scale = self.flat(tokens.indices), self.flat(tokens.scale)
        self._tokens = tokens._replace(indices=index, scale=scale)
        self._flat_input = _flat_view(head.input)

    def flat(self, values: Any, leading: int = 0) -> Any:
        """Per-token values with one dim for the tokens that the loop takes."""
        if values is None:
            return None
        shape = values.shape
        values = values.reshape(*shape[:leading], self._all, *shape[leading + self._token_dims :])
        return values if self._head.rows is None else values.index_select(leading, self._head.rows)

    def spread(self, values: Tensor) -> Tensor:
        """The reverse, along the last dim. Tokens that were not taken get 0."""
        if self._head.rows is not None:
            whole = values.new_zeros(*values.shape[:-1], self._all)
            values = whole.index_copy_(-1, self._head.rows, values)
        return values.view((*values.shape[:-1], *self._head.input.shape[:-1]))

    def _tokens_of(self, chunk: slice) -> Tokens:
        index, _, scale = self._tokens[:3]
        return self._tokens._replace(
            indices=index[chunk], scale=None if scale is None else scale[chunk]
        )

    def _buffer(self, rows: int, columns: int) -> Tensor:
        pitch = padded(columns, self._head.dtype.itemsize)
        return self._head.input.new_empty((rows, pitch), dtype=self._head.dtype)

    def _hidden(self, chunk: slice, staging: Tensor) -> Tensor:
        head, flat = self._head, self._flat_input
        if head.rows is not None:
            states = _gathered(head.input if flat is None else flat, head.rows[chunk])
        elif flat is None:
            states = _gathered(
                head.input, torch.arange(chunk.start, chunk.stop, device=staging.device)
            )
        else:
            states = flat[chunk]
        staged = staging[: len(states), : states.shape[1]]
        if states.dtype != head.dtype or not is_dense(states):
            states = staged.copy_(states)
        if is_loss(self._tokens.form) and head.rows is None and self._differentiates:
            # An ignored token's zero gradient, times a NaN here, would spoil a product.
            counted = self._tokens.indices[chunk, None] != self._tokens.ignore_index
            states = torch.where(counted, states, staged.new_zeros(()), out=staged)
        return states

    def _write_input_gradient(
        self, chunk: slice, gradient: Tensor, projection: Projection, whole: Tensor
    ) -> None:
        head = self._head
        whole, dtype = whole.view(self._all, whole.shape[-1]), product_dtype(whole.dtype, head)
        if head.rows is None and whole.dtype == dtype:
            projection.to_hidden(gradient, whole[chunk])
            return
        part = whole.new_empty((len(gradient), whole.shape[1]), dtype=dtype)
        projection.to_hidden(gradient, part)
        if head.rows is None:
            whole[chunk] = part
        else:
            whole = whole.zero_() if chunk.start == 0 else whole
            whole.index_copy_(0, head.rows[chunk], part.to(whole.dtype))

    def _weight_sum(self, chunks: Chunks) -> Tensor | None:
        wanted = self._gradients[1]
        if wanted is None:
            return None
        dtype = product_dtype(wanted.dtype, self._head)
        most = {torch.bfloat16: _MOST_CHUNKS_SUMMED_IN_BF16, torch.float16: 1}.get(dtype, math.inf)
        dtype = torch.float32 if chunks.count > most else dtype
        return wanted if dtype == wanted.dtype else torch.empty_like(wanted, dtype=dtype)

    def run(self, kernel: Callable[[slice, Tokens, Tensor, Tensor | None], None]) -> None:
        """kernel(chunk, its tokens, its logits, where their gradient goes if one is needed)"""
        head, (of_input, of_weight, of_bias) = self._head, self._gradients
        classes, width = head.weight.shape
        chunks, apart = self.chunks, self._apart
        if chunks.count == 0:
            for each in self._gradients:
                if each is not None:
                    each.zero_()
            return
        weight_sum, bias_sum = self._weight_sum(chunks), None
        if of_bias is not None:
            bias_sum = torch.zeros_like(of_bias, dtype=working_dtype(of_bias.dtype))
        bias = None if head.bias is None else head.bias.to(head.dtype)
        projection = Projection(head.weight.to(head.dtype), bias, weight_sum, chunks.cublas_bytes)
        staging = self._buffer(chunks.size, width)
        buffers = [self._buffer(chunks.size, classes) for _ in range(1 + apart)]
        if apart:
            buffers[1][:, classes:] = 0

        for chunk in chunks:
            hidden = self._hidden(chunk, staging)
            logits, gradient = buffers[0][: len(hidden)], buffers[-1][: len(hidden)]
            projection.forward(hidden, logits)
            written = gradient[:, :classes] if self._differentiates else None
            kernel(chunk, self._tokens_of(chunk), logits[:, :classes], written)
            if of_input is not None:
                self._write_input_gradient(chunk, gradient, projection, of_input)
            projection.to_weight(gradient, hidden, accumulates=chunk.start > 0)
            if bias_sum is not None:
                add_rows(gradient[:, :classes], bias_sum, chunks.cublas_bytes)
            del hidden  # or two chunks' gathered rows are held at once
        projection.complete_weight_sum()
        for whole, total in ((of_weight, weight_sum), (of_bias, bias_sum)):
            if whole is not None and total is not None and total is not whole:
                whole.copy_(total)
