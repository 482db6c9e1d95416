"""The three products with a head's weight, for any number of classes.

cuBLAS takes up to ten times as long if the classes don't fill whole 16-byte vectors, however the
rows are padded. So the last few classes get products of their own, with a zero-padded copy of
their weights, and logits that reach into the padding of the chunk's rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedops._spec.chunks import aligned_part, padded

from .products import Products, is_dense, is_on_gpu


class _Piece(NamedTuple):
    columns: slice
    weight: Tensor
    bias: Tensor | None
    weight_sum: Tensor | None


def _zero_padded(values: Tensor, rows: int) -> Tensor:
    result = values.new_zeros((rows, *values.shape[1:]))
    result[: len(values)] = values
    return result


class Projection:
    """Logits and their gradient are passed as whole padded rows. The gradient's padding is zero."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, weight_sum: Tensor | None, cublas_bytes: int
    ) -> None:
        weight = weight if is_dense(weight) else weight.contiguous()
        self._multiply, self._weight_sum = Products(weight, cublas_bytes), weight_sum
        whole = aligned_part(len(weight), weight.itemsize) if is_on_gpu(weight) else len(weight)
        # A copy of the bias is aligned, as cuBLAS wants it.
        own_bias = (
            None if bias is None else bias[:whole].clone(memory_format=torch.contiguous_format)
        )
        own_sum = None if weight_sum is None else weight_sum[:whole]
        self._pieces = [_Piece(slice(0, whole), weight[:whole], own_bias, own_sum)]
        if whole < len(weight):
            count = padded(len(weight), weight.itemsize) - whole
            own_bias = None if bias is None else _zero_padded(bias[whole:], count)
            own_sum = None if weight_sum is None else weight_sum.new_empty(count, weight.shape[1])
            last = _Piece(
                slice(whole, whole + count), _zero_padded(weight[whole:], count), own_bias, own_sum
            )
            # First, so that the input's gradient has one rounding that matters.
            self._pieces.insert(0, last)

    def forward(self, hidden: Tensor, logits: Tensor) -> None:
        for piece in self._pieces:
            self._multiply(hidden, piece.weight.T, logits[:, piece.columns], piece.bias)

    def to_hidden(self, gradient: Tensor, result: Tensor) -> None:
        for i, piece in enumerate(self._pieces):
            self._multiply(gradient[:, piece.columns], piece.weight, result, accumulates=i > 0)

    def to_weight(self, gradient: Tensor, hidden: Tensor, accumulates: bool) -> None:
        for columns, _, _, weight_sum in self._pieces:
            if weight_sum is not None:
                self._multiply(gradient[:, columns].T, hidden, weight_sum, accumulates=accumulates)

    def complete_weight_sum(self) -> None:
        columns, _, _, last = self._pieces[0]
        if self._weight_sum is not None and last is not None and columns.start > 0:
            self._weight_sum[columns] = last[: len(self._weight_sum) - columns.start]
