"""The parts of PyTorch that csrc/python/pytorch.c calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops import _C

from . import private

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def bind(applies: tuple[Callable[..., Any], ...]) -> None:
    _C.bind_torch(
        (
            Tensor,
            torch.nn.Parameter,
            private.INTERCEPTORS,
            private.FORWARD_AD_GLOBALS,
            torch.is_grad_enabled,
            torch.is_autocast_enabled,
            private.has_storage,
            Tensor.is_neg,
            private.current_cuda_device,
            private.empty_strided("cpu"),
            private.empty_strided("cuda"),
            workspace,
            *applies,
            KERNEL_DTYPES,
            private.FORWARD_LEVEL_NAME,
            "is_meta",
            "requires_grad",
        )
    )
