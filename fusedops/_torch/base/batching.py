"""Rewrites an operator's arguments under vmap, with the batch as a new first dim."""

from typing import Any

from torch import Tensor


def batch_first(size: int, batch_dims: Any, value: Any) -> Any:
    """Every tensor, in records and lists too, gets the batch dim as a view."""
    if isinstance(value, Tensor):
        is_shared = batch_dims is None
        return value.expand(size, *value.shape) if is_shared else value.movedim(batch_dims, 0)
    if batch_dims is None:
        return value
    items = [batch_first(size, dim, each) for dim, each in zip(batch_dims, value, strict=True)]
    return value._make(items) if hasattr(value, "_make") else items


def aligned(*operands: Tensor | None) -> list[Any]:
    """Pads tensors that broadcast together, so that their batch dims line up."""
    ndim = max(each.ndim for each in operands if each is not None)
    return [
        None if each is None else each[(slice(None), *[None] * (ndim - each.ndim))]
        for each in operands
    ]
