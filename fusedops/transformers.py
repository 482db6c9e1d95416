"""A Hugging Face causal language model's training loss, without its logits."""

from typing import Any, TypeVar

import torch

# Pickles of patched models and of their outputs find these two imports' names in this module.
from ._integrations.huggingface.output import _output  # noqa: F401
from ._integrations.huggingface.patch import Patch, _CausalPatch, _divert, _Loss  # noqa: F401
from ._spec.linear import workspace_limit
from ._torch.base.private import uncompiled

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=torch.nn.Module)


def _unwrapped(model: Any) -> Any:
    """Looks inside torch.compile's, DistributedDataParallel's and PEFT's wrappers, in any order."""
    model = uncompiled(model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model.get_base_model()) if hasattr(model, "get_base_model") else model


def _language_model(model: Any) -> Any:
    inner = _unwrapped(model)
    if not hasattr(inner, "get_output_embeddings") or not hasattr(type(inner), "loss_function"):
        raise TypeError(
            f"model is of type {type(model).__name__}: expected a causal language model"
        )
    return inner


def patch(
    model: Model, *, skip_ignored: bool = False, max_workspace_bytes: int | None = None
) -> Model:
    """Makes the loss come from `linear_cross_entropy`, whose options these are. Returns `model`.

    That holds for calls with labels in training mode, whose `logits` are then None. Other calls
    are unchanged. The model is checked against its own forward pass on a few tokens, which leaves
    no trace. If the loss would differ, ValueError names the cause and the model is left unpatched.
    """
    inner = _language_model(model)
    options = {
        "skip_ignored": skip_ignored,
        "max_workspace_bytes": workspace_limit(max_workspace_bytes),
    }
    unpatch(model)
    _CausalPatch(inner, options).install()
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was done. Returns `model`."""
    installed = _CausalPatch.of(_language_model(model))
    if installed is not None:
        installed.remove()
    return model
