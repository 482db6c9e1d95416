"""The matrix products that C's loop leaves to PyTorch on the CPU."""

import math

import torch
from torch import Tensor

from fusedops._spec.linear import Matrix

_SMALLEST_TILE = 4096  # elements


def as_tensor(matrix: Matrix) -> Tensor:
    owner, address, dtype, shape, (down, across) = matrix
    owner = owner.detach()  # a shortcut runs in its caller's grad mode
    typed: Tensor = owner.view(getattr(torch, dtype)) if owner.dtype == torch.uint8 else owner
    size = typed.itemsize
    start = typed.storage_offset() + (address - typed.data_ptr()) // size
    return typed.as_strided(shape, (down // size, across // size), start)


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _add_widened_product(left: Tensor, right: Tensor, result: Tensor, spare_bytes: int) -> None:
    """PyTorch has no product of 16-bit matrices into fp32. Two widened tiles are held at once."""
    tile = max(spare_bytes // 8, _SMALLEST_TILE)
    depth = min(len(right), math.isqrt(tile))
    for inner in _spans(len(right), depth):
        for columns in _spans(right.shape[1], tile // depth):
            wide = right[inner, columns].float()
            for rows in _spans(len(left), tile // depth):
                result[rows, columns].addmm_(left[rows, inner].float(), wide)


def multiply(
    left: Matrix, right: Matrix, bias: Matrix | None, into: Matrix, accumulates: bool, spare: int
) -> None:
    a, b, result = as_tensor(left), as_tensor(right), as_tensor(into)
    if result.dtype != a.dtype:
        if bias is not None:
            result.copy_(as_tensor(bias))
        elif not accumulates:
            result.zero_()
        _add_widened_product(a, b, result, spare)
    elif bias is not None:
        torch.addmm(as_tensor(bias)[0], a, b, out=result)
    else:
        result.addmm_(a, b, beta=int(accumulates))
