"""Matrix products and rescaling: the extension's on CUDA, and PyTorch's on the CPU."""

import torch
from torch import Tensor

from .. import _C, _plans

_WIDENED_AT_ONCE = 1 << 22  # elements
# cuBLAS may add a whole vocabulary's terms one by one, and then has 8 times the error.
_DEEPEST_FP32_SUM = 4096


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or _plans.is_emulating()


def is_dense(matrix: Tensor) -> bool:
    """Whether cuBLAS can take it as it lies."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _multiply_on_cpu(
    left: Tensor, right: Tensor, bias: Tensor | None, result: Tensor, accumulates: bool
) -> None:
    if bias is not None:
        torch.addmm(bias, left, right, out=result)
    elif result.dtype == left.dtype:
        result.addmm_(left, right, beta=int(accumulates))
    else:
        right = right.to(result.dtype)
        rows = max(_WIDENED_AT_ONCE // left.shape[1], 1)
        for part, into in zip(left.split(rows), result.split(rows), strict=True):
            into.addmm_(part.to(result.dtype), right, beta=int(accumulates))


class Products:
    def __init__(self, like: Tensor, cublas_bytes: int) -> None:
        self._scratch = like.new_empty(cublas_bytes, dtype=torch.uint8) if is_on_gpu(like) else None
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
            _multiply_on_cpu(left, right, bias, result, accumulates)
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
    """In place if the gradient, which is contiguous, already has the dtype."""
    if gradient.dtype != dtype:
        return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))
    if is_on_gpu(gradient):
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        _C.rescale(None, None, gradient.view(-1), factor.to(wide))
    elif factor != 1:
        gradient.mul_(factor.item())
    return gradient
