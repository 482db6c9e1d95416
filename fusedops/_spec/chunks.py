"""How a linear operator's tokens are cut into chunks whose logits fit the workspace."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from . import arguments as _arguments

# A little over 1 GiB, so that 1 GiB of logits fits with its hidden states and cuBLAS's share.
DEFAULT_WORKSPACE_BYTES = 1112 << 20
BLOCK_TOKENS = 1024  # whose states ranks exchange at once, in a mean or a sum
_MOST_CUBLAS_BYTES = 32 << 20  # what NVIDIA advises for Hopper
_ROW_ALIGNMENT = 128  # bytes
_VECTOR_BYTES = 16
_PRODUCT_TILE = 256  # tokens: a chunk of whole tiles wastes none of a product's work


def workspace_limit(max_workspace_bytes: Any) -> int:
    if max_workspace_bytes is None:
        return DEFAULT_WORKSPACE_BYTES
    limit = _arguments.index(max_workspace_bytes, "an int", "max_workspace_bytes")
    return min(limit, 1 << 62)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def padded(count: int, itemsize: int) -> int:
    """A row's stride: cuBLAS is several times slower on rows that are not aligned."""
    return _round_up(count, _ROW_ALIGNMENT // itemsize)


def aligned_part(classes: int, itemsize: int) -> int:
    """The first classes, which cuBLAS can take at full speed. A handful are not worth splitting."""
    rounded = classes - classes % (_ROW_ALIGNMENT // itemsize)
    return rounded if rounded and classes * itemsize % _VECTOR_BYTES else classes


def too_little_workspace(limit: int, needed: int) -> str:
    return f"max_workspace_bytes is {limit}: expected at least {needed}, which one token needs"


class Chunks:
    def __init__(self, tokens: int, bytes_a_token: int, limit: int) -> None:
        if limit < bytes_a_token:
            raise ValueError(too_little_workspace(limit, bytes_a_token))
        spare = min(limit // 32, limit - bytes_a_token, _MOST_CUBLAS_BYTES)
        self.cublas_bytes = spare // 1024 * 1024
        self._most = most = (limit - self.cublas_bytes) // max(bytes_a_token, 1) or 1
        self.can_hold_blocks = most >= min(tokens, BLOCK_TOKENS)
        multiple = _PRODUCT_TILE if most >= 4 * _PRODUCT_TILE else 8 if most >= 32 else 1
        self.count = -(-tokens // (most // multiple * multiple))
        even = -(-tokens // max(self.count, 1))
        self.size = min(_round_up(even, multiple), tokens)
        self._edges = [*range(0, tokens, self.size or 1), tokens]

    def end_with_blocks(self, ends: Sequence[int]) -> None:
        """Cuts again, with as many whole blocks in each chunk as fit."""
        edges = [0]
        for start, end in itertools.pairwise([0, *ends]):
            if end - edges[-1] > self._most:
                edges.append(start)
        self._edges = [*edges, ends[-1]] if ends[-1] else edges
        self.count = len(self._edges) - 1
        self.size = max([chunk.stop - chunk.start for chunk in self], default=0)

    def __iter__(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise(self._edges))
