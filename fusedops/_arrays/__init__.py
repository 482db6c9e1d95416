"""The front ends for NumPy, CuPy and other DLPack producers."""

from .divergences import divergence, linear_divergence
from .linear import from_head
from .merge import merge_attention
from .slices import over_slices
from .tokens import from_logits

__all__ = [
    "divergence",
    "from_head",
    "from_logits",
    "linear_divergence",
    "merge_attention",
    "over_slices",
]
