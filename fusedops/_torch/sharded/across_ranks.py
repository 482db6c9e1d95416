"""logsumexp and merge_attention with one part on each rank of a named group."""

import math

import torch
from torch import Tensor

from fusedops._api import slices as _slices
from fusedops._spec.tokens import MOST_DIMS
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.parallel.collectives import gathered, own_part, summed


def logsumexp(input: Tensor, group: str) -> Tensor:
    if input.ndim >= MOST_DIMS:  # with no room for the ranks' dim
        return logsumexp(input.flatten(), group).view(input.shape)
    return _slices.logsumexp(gathered(input, group), 0)  # type: ignore[no-any-return]


def merge_attention(
    output: Tensor, lse: Tensor, base: float, dtype: torch.dtype, group: str
) -> tuple[Tensor, Tensor]:
    working = working_dtype(dtype, output)
    lses, log_base = gathered(lse.to(working), group), math.log(base)
    options = {"scale": log_base, "mask": ~lses.isinf()}
    weight = own_part(_slices.softmax(lses, 0, **options), group)
    rescaled = torch.where(lse.isinf()[..., None], 0, output) * weight[..., None]
    return summed(rescaled, group).to(dtype), _slices.logsumexp(lses, 0, **options) / log_base
