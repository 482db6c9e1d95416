"""Fused log-sum-exp operators for PyTorch, NumPy, CuPy and other DLPack arrays."""

from ._merge import merge_attention
from ._slices import log_softmax, logsumexp, softmax
from ._token_options import TokenStats
from ._tokens import cross_entropy, linear_cross_entropy, linear_token_logprobs, token_logprobs

__version__ = "0.1.0"
__all__ = [
    "TokenStats",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_logprobs",
    "log_softmax",
    "logsumexp",
    "merge_attention",
    "softmax",
    "token_logprobs",
]
