"""A Hugging Face causal language model's training loss, without its logits."""

from typing import Any, TypeVar

import torch

from ._chunks import workspace_limit
from ._torch.causal_patch import Patch

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=torch.nn.Module)


def _language_model(model: Any) -> Any:
    """Looks inside PEFT's and torch.compile's wrappers."""
    inner = getattr(model, "_orig_mod", model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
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
    are unchanged. The model is checked against its own forward pass on a few tokens. If the loss
    would differ, ValueError names the cause and the model is left unpatched.
    """
    inner = _language_model(model)
    options = {
        "skip_ignored": skip_ignored,
        "max_workspace_bytes": workspace_limit(max_workspace_bytes),
    }
    unpatch(model)
    Patch(inner, options).install()
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was done. Returns `model`."""
    installed = Patch.of(_language_model(model))
    if installed is not None:
        installed.remove()
    return model
