"""The parts of PyTorch that csrc/python/pytorch.c calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _C

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def _empty_strided(device: str) -> Callable[..., Any]:
    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # What torch.compile's generated code allocates with: the same memory in a third of the time.
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device}", public)


def bind(applies: tuple[Callable[..., Any], ...]) -> None:
    interceptors = (
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._are_functorch_transforms_active,
        getattr(torch._C, "_is_tracing", bool),  # torch.jit is on its way out
    )
    _C.bind_torch(
        (
            Tensor,
            torch.nn.Parameter,
            interceptors,
            vars(torch.autograd.forward_ad),
            torch.is_grad_enabled,
            torch.is_autocast_enabled,
            torch._C._has_storage,
            Tensor.is_neg,
            getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device),
            _empty_strided("cpu"),
            _empty_strided("cuda"),
            workspace,
            *applies,
            KERNEL_DTYPES,
            "_current_level",
            "is_meta",
            "requires_grad",
        )
    )
