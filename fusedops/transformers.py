"""A Hugging Face language model's training loss, without its logits."""

from typing import Any, TypeVar

import torch

# Pickles of patched models and of their outputs find the names of the first two in this module.
from ._integrations.huggingface.output import _output  # noqa: F401
from ._integrations.huggingface.patch import Patch, _Bypassed, _CausalPatch, _divert, _Loss  # noqa: F401
from ._integrations.huggingface.tally import status_of
from ._integrations.status import Status
from ._spec.arguments import check_flag
from ._spec.linear import workspace_limit
from ._spec.tokens import for_loss
from ._torch.base.private import uncompiled

__all__ = ["patch", "status", "unpatch"]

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
            f"model is of type {type(model).__name__}: expected a language model from transformers"
        )
    return inner


def patch(
    model: Model,
    *,
    evaluation: bool = False,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    skip_ignored: bool | None = None,
    max_workspace_bytes: int | None = None,
) -> Model:
    """Makes the loss come from `linear_cross_entropy`, whose options these are. Returns `model`.

    That holds for calls with labels in training mode, and with `evaluation` in eval() mode too.
    Their `logits` are None. Other calls are unchanged. By default, ignored tokens are skipped
    wherever that stalls no GPU.

    If the loss would differ, ValueError names the cause. That comes from a run on a few tokens,
    which leaves no trace, or else from the first call.

    >>> import torch, transformers, fusedops
    >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    >>> model = fusedops.transformers.patch(transformers.GPT2LMHeadModel(config))
    >>> ids = torch.tensor([[1, 2, 3]])
    >>> output = model.train()(ids, labels=ids)
    >>> output.loss.backward()
    >>> output.logits is None
    True
    """
    inner = _language_model(model)
    check_flag("evaluation", evaluation)
    if skip_ignored is not None:
        check_flag("skip_ignored", skip_ignored)
    checked = for_loss(None, None, None, "mean", label_smoothing, None, None, z_loss)
    options = {
        "label_smoothing": checked.smoothing,
        "z_loss": checked.z_loss,
        "skip_ignored": skip_ignored,
        "max_workspace_bytes": workspace_limit(max_workspace_bytes),
    }
    unpatch(model)
    _CausalPatch(inner, options, evaluation).install()
    return model


def status(model: torch.nn.Module) -> Status:
    """`patched`, `fused_calls`, `unfused_calls`, and the `reason` for the last of those.

    It counts the calls since `patch` that were in training mode, or had labels.

    >>> import torch, transformers, fusedops
    >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    >>> model = fusedops.transformers.patch(transformers.GPT2LMHeadModel(config))
    >>> fusedops.transformers.status(model)
    Status(patched=True, fused_calls=0, unfused_calls=0, reason=None)
    """
    installed = _CausalPatch.of(_language_model(model))
    return Status() if installed is None else status_of(installed.tally)


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if it was done. Returns `model`.

    >>> import torch, transformers, fusedops
    >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    >>> model = fusedops.transformers.patch(transformers.GPT2LMHeadModel(config))
    >>> fusedops.transformers.status(fusedops.transformers.unpatch(model)).patched
    False
    """
    installed = _CausalPatch.of(_language_model(model))
    if installed is not None:
        installed.remove()
    return model
