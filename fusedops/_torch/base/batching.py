"""Rewrites an operator's arguments under vmap, with the batch as a new first dim."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def batch_first(size: int, batch_dims: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Every tensor gets the batch dim, as a view. Lists of dims move one to the right."""

    def rewritten(arg: Any, batch_dim: Any) -> Any:
        if isinstance(arg, Tensor):
            return arg.expand(size, *arg.shape) if batch_dim is None else arg.movedim(batch_dim, 0)
        return [dim + 1 for dim in arg] if isinstance(arg, (list, tuple)) else arg

    return [rewritten(arg, dim) for arg, dim in zip(args, batch_dims, strict=True)]


def align_ranks(args: list[Any], positions: Sequence[int]) -> None:
    """Pads the tensors that broadcast together, so that their batch dims line up."""
    present = [i for i in positions if args[i] is not None]
    ndim = max(args[i].ndim for i in present)
    for i in present:
        args[i] = args[i][(slice(None), *[None] * (ndim - args[i].ndim))]
