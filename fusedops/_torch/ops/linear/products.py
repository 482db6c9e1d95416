"""Matrix products and rescaling: the extension's on CUDA, and PyTorch's on the CPU."""

import math

import torch
from torch import Tensor

from fusedops import _C, _plans

# Over more rows, PyTorch's sum on CUDA takes a buffer of up to a quarter of their size.
SUMMED_ROWS = 512
_SMALLEST_TILE = 4096  # elements
# cuBLAS may add a whole vocabulary's terms one by one, and then has 8 times the error.
_DEEPEST_FP32_SUM = 4096


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or _plans.is_emulating()


def is_dense(matrix: Tensor) -> bool:
    """Whether cuBLAS can take it as it lies."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _tile(spare_bytes: int) -> int:
    """The elements of a matrix that the CPU widens at once. Two such tiles are held."""
    return max(spare_bytes // 8, _SMALLEST_TILE)


def _add_widened_product(left: Tensor, right: Tensor, result: Tensor, tile: int) -> None:
    depth = min(len(right), math.isqrt(tile))
    for inner in _spans(len(right), depth):
        for columns in _spans(right.shape[1], tile // depth):
            wide = right[inner, columns].float()
            for rows in _spans(len(left), tile // depth):
                result[rows, columns].addmm_(left[rows, inner].float(), wide)


def _multiply_on_cpu(
    left: Tensor, right: Tensor, bias: Tensor | None, result: Tensor, accumulates: bool, tile: int
) -> None:
    if bias is not None:
        torch.addmm(bias, left, right, out=result)
    elif result.dtype == left.dtype:
        result.addmm_(left, right, beta=int(accumulates))
    else:
        _add_widened_product(left, right, result if accumulates else result.zero_(), tile)


def add_rows(matrix: Tensor, total: Tensor, spare_bytes: int) -> None:
    """total += matrix.sum(0), with no copy of the matrix in the dtype of `total`."""
    if matrix.is_cpu and matrix.dtype != total.dtype:
        for rows in matrix.split(SUMMED_ROWS):
            for columns in _spans(len(total), _tile(spare_bytes) // len(rows)):
                total[columns] += rows[:, columns].sum(0, dtype=total.dtype)
        return
    whole = len(matrix) // SUMMED_ROWS * SUMMED_ROWS
    if whole:
        total += matrix[:whole].unflatten(0, (-1, SUMMED_ROWS)).sum(1, dtype=total.dtype).sum(0)
    if whole < len(matrix):
        total += matrix[whole:].sum(0, dtype=total.dtype)


class Products:
    def __init__(self, like: Tensor, cublas_bytes: int) -> None:
        self._scratch = like.new_empty(cublas_bytes, dtype=torch.uint8) if is_on_gpu(like) else None
        self._tile = _tile(cublas_bytes)
        self._tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"

    def __call__(
        self,
        left: Tensor,
        right: Tensor,
        result: Tensor,
        bias: Tensor | None = None,
        accumulates: bool = False,
    ) -> None:
        """result = left @ right + bias, or result += left @ right. It may be fp32 from 16 bits."""
        if right.numel() == 0 or result.numel() == 0:
            if not accumulates:
                result[...] = 0 if bias is None else bias
        elif self._scratch is None:
            _multiply_on_cpu(left, right, bias, result, accumulates, self._tile)
        else:
            exact = left.dtype == torch.float32 and not self._tf32
            depth = _DEEPEST_FP32_SUM if exact else len(right)
            for start in range(0, len(right), depth):
                operands = left[:, start : start + depth], right[start : start + depth]
                _C.product(
                    None, None, *operands, bias, result, self._scratch, accumulates, self._tf32
                )
                bias, accumulates = None, True


def rescaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """It takes over the gradient, which is contiguous."""
    if gradient.dtype != dtype and gradient.is_cpu:  # where mul would make a wide copy first
        return gradient.mul_(factor).to(dtype)
    if gradient.dtype != dtype:
        return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))
    if is_on_gpu(gradient):
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        _C.rescale(None, None, gradient.view(-1), factor.to(wide))
    elif factor != 1:
        gradient.mul_(factor.item())
    return gradient
