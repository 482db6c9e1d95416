"""The parts of PyTorch that csrc/python/pytorch.c calls."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedops import _C

from . import private

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def bind(applies: Mapping[str, Callable[..., Any]]) -> None:
    """`applies` has the `apply` of each shortcut's autograd.Function, by the operator's name."""
    _C.bind_torch(
        tensor_type=Tensor,
        parameter_type=torch.nn.Parameter,
        interceptors=private.INTERCEPTORS,
        forward_ad_globals=private.FORWARD_AD_GLOBALS,
        forward_level_name=private.FORWARD_LEVEL_NAME,
        is_grad_enabled=torch.is_grad_enabled,
        is_autocast_enabled=torch.is_autocast_enabled,
        has_storage=private.has_storage,
        is_neg=Tensor.is_neg,
        current_device=private.current_cuda_device,
        empty_cpu=private.empty_strided("cpu"),
        empty_cuda=private.empty_strided("cuda"),
        workspace=workspace,
        float16=torch.float16,
        bfloat16=torch.bfloat16,
        float32=torch.float32,
        float64=torch.float64,
        **{f"apply_{name}": apply for name, apply in applies.items()},
    )
