"""How ranks exchange the states of a linear mean or sum, whose gradients are formed on the way.

Each rank cuts its own chunks, from its own shard, layout, dtype and workspace. The collectives must
not depend on these, and no rank can ask the others without a wait. So there is one exchange for
each block of tokens, skipped ones included, and a rank ends its chunks where blocks end.
"""

import bisect

import torch
from torch import Tensor

from fusedops._spec import chunks as _chunks

from .vocabulary import Vocabulary


class BlockExchange:
    """`partial` is (fields, the tokens that are taken), and `rows` numbers those among `tokens`."""

    def __init__(
        self, vocabulary: Vocabulary, partial: Tensor, rows: Tensor | None, tokens: int, ranks: int
    ) -> None:
        self._vocabulary, self._partial, self._rows = vocabulary, partial, rows
        self._block, self._sent = _chunks.BLOCK_TOKENS, 0
        self._own = partial if rows is None else partial.new_zeros(len(partial), tokens)
        self._states = partial.new_empty(ranks, len(partial), tokens)
        # Where each block ends, among the tokens that are taken.
        starts = range(0, max(tokens, 1), self._block)
        self.ends = [min(start + self._block, tokens) for start in starts]
        if rows is not None:
            self.ends = torch.searchsorted(rows, rows.new_tensor(self.ends)).tolist()

    def _send_through(self, stop: int) -> None:
        ready = bisect.bisect_right(self.ends, stop)
        if self._rows is not None and ready > self._sent:
            taken = slice(self.ends[self._sent - 1] if self._sent else 0, stop)
            self._own.index_copy_(1, self._rows[taken], self._partial[:, taken])
        for i in range(self._sent, ready):
            block = slice(i * self._block, (i + 1) * self._block)
            self._states[..., block] = self._vocabulary.exchange(self._own[:, block])
        self._sent = max(self._sent, ready)

    def of_chunk(self, chunk: slice) -> Tensor:
        """Every rank's states. This rank's own must be made as far as the chunk's last block."""
        self._send_through(chunk.stop)
        return self._states[..., chunk if self._rows is None else self._rows[chunk]]

    def of_all(self) -> Tensor:
        self._send_through(self.ends[-1])
        return self._states
