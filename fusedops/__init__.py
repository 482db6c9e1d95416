"""Fused log-sum-exp operators for PyTorch, NumPy, CuPy and other DLPack arrays."""

from ._merge import merge_attention
from ._slices import log_softmax, logsumexp, softmax

__version__ = "0.1.0"
__all__ = ["log_softmax", "logsumexp", "merge_attention", "softmax"]
