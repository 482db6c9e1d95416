"""Runs a newly patched model on a few tokens, so that a refusal comes before training does."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .head import Refusal
from .snapshot import restored

_TOKENS = 8


def _is_whole(model: Any) -> bool:
    """A sharded model would need every rank, and would keep traces of the run."""
    return all(
        type(each).__torch_dispatch__ is Tensor.__torch_dispatch__ and not each.is_meta
        for each in model.parameters()
    )


def _takes_only_tokens(model: Any) -> bool:
    labels = {name for name in inspect.signature(model.forward).parameters if "label" in name}
    return model.main_input_name == "input_ids" and labels <= {"labels", "shift_labels"}


def _inputs(model: Any, classes: int) -> dict[str, Any]:
    embeddings = model.get_input_embeddings().weight
    count, random = min(len(embeddings), classes), torch.Generator().manual_seed(0)
    # The ends of a vocabulary hold special tokens.
    ids = torch.randint(count // 4, count // 2 + 1, (1, _TOKENS), generator=random, device="cpu")
    inputs: dict[str, Any] = dict.fromkeys(["input_ids", "labels"], ids.to(embeddings.device))
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    return inputs


def try_out(model: Any, classes: int, fused: Callable[[dict[str, Any]], Any]) -> None:
    """Leaves a model that it can't run to its first call, which is checked like every other."""
    if not (_takes_only_tokens(model) and _is_whole(model)):
        return
    with restored(model), torch.no_grad():
        for module in model.modules():  # training mode for the loss alone
            module.training = module is model
        try:
            fused(_inputs(model, classes))
        except Exception as error:
            # Else it needs more than tokens, say, or is not on its GPU yet.
            if isinstance(error, Refusal) or str(error).startswith("max_workspace_bytes"):
                raise
