"""A head as TRL hands it over: hidden states, a weight and a bias."""

from typing import Any

import torch
from torch import Tensor

from fusedops._torch.base import tensors

PARTITIONED = "the head is partitioned by DeepSpeed's ZeRO-3; ZeRO-2 and FSDP are fused"


def obstacle(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why a call has to stay on TRL's own head."""
    operands = {"input": hidden, "weight": weight, "bias": bias}
    given = {name: each for name, each in operands.items() if each is not None}
    for name, each in given.items():
        if type(each) not in (Tensor, torch.nn.Parameter):
            return f"the head's {name} is a {type(each).__name__}, not a plain tensor"
        if not tensors.has_kernel([each]):
            return f"the head's {name} is {each.dtype} on {each.device.type}, which has no kernel"
    # ZeRO-3 frees the weight after forward, and only TRL's backward gathers it again.
    is_partitioned = hasattr(weight, "ds_id") and tensors.needs_gradient(list(given.values()))
    return PARTITIONED if is_partitioned else None


def beside(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, Any]:
    """The weight and the bias, in a dtype that the hidden states can be multiplied with."""
    if torch.is_autocast_enabled(hidden.device.type):
        return weight, bias
    return weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
