"""logsumexp and merge_attention with one part on each rank of a named group."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.slices import LOGSUMEXP, SOFTMAX, SliceOperator
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.ops.slices import front_end as slices
from fusedops._torch.parallel.collectives import gathered, own_part, summed


def _over_ranks(operator: SliceOperator, input: Tensor, **options: Any) -> Tensor:
    result: Tensor = slices.run(operator, slices.checked(operator, input, 0, **options))
    return result


def logsumexp(input: Tensor, group: str) -> Tensor:
    if input.ndim >= _C.MAX_DIMS:  # with no room for the ranks' dim
        return logsumexp(input.flatten(), group).view(input.shape)
    return _over_ranks(LOGSUMEXP, gathered(input, group))


def merge_attention(
    output: Tensor, lse: Tensor, base: float, dtype: torch.dtype, group: str
) -> tuple[Tensor, Tensor]:
    working = working_dtype(dtype, output)
    lses, log_base = gathered(lse.to(working), group), math.log(base)
    options = {"scale": log_base, "mask": ~lses.isinf()}
    weight = own_part(_over_ranks(SOFTMAX, lses, **options), group)
    rescaled = torch.where(lse.isinf()[..., None], 0, output) * weight[..., None]
    return summed(rescaled, group).to(dtype), _over_ranks(LOGSUMEXP, lses, **options) / log_base
