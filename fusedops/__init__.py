"""Fused log-sum-exp operators for PyTorch, NumPy, CuPy and other DLPack arrays."""

import importlib.util
from types import ModuleType

from . import _old_names  # noqa: F401
from ._api.merge import merge_attention
from ._api.slices import log_softmax, logsumexp, softmax
from ._api.soft import divergence, linear_divergence
from ._api.tokens import cross_entropy, linear_cross_entropy, linear_token_logprobs, token_logprobs
from ._integrations.switch import disable, enable, enabled
from ._spec.tokens import TokenStats

__version__ = "0.1.0"
__all__ = [
    "TokenStats",
    "cross_entropy",
    "disable",
    "divergence",
    "enable",
    "enabled",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_logprobs",
    "log_softmax",
    "logsumexp",
    "merge_attention",
    "softmax",
    "token_logprobs",
]
# These wait until they are asked for.
_NEED_PYTORCH = ("distributed", "library", "nn", "transformers", "trl")
_SUBMODULES = ("special", *_NEED_PYTORCH)


def __dir__() -> list[str]:
    names = [*__all__, *_SUBMODULES, *[name for name in globals() if name.startswith("__")]]
    # help() gets each name that is listed, so none may fail to import.
    has_pytorch = importlib.util.find_spec("torch")
    return [name for name in names if has_pytorch or name not in _NEED_PYTORCH]


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
