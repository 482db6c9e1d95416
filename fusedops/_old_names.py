"""The private modules that pickles from version 0.1.0 name, and where those names are now."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "_merge": ("fusedops", "merge_attention"),
    "_slices": ("fusedops", "logsumexp softmax log_softmax"),
    "_switch": ("fusedops", "enable disable enabled"),
    "_token_options": ("fusedops", "TokenStats"),
    "_tokens": (
        "fusedops",
        "cross_entropy token_logprobs linear_cross_entropy linear_token_logprobs",
    ),
    "_torch.causal_patch": ("fusedops.transformers", "Patch _Loss _divert"),
}


class _Moved(ModuleType):
    """Imports the new home only when one of its names is asked for."""

    def __getattr__(self, name: str) -> Any:
        home, names = _MOVED[self.__name__.removeprefix("fusedops.")]
        if name not in names.split():
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(home), name)


# Importing one of these imports its parents first, and then finds it here.
sys.modules.update({f"fusedops.{old}": _Moved(f"fusedops.{old}") for old in _MOVED})
