"""The parts of PyTorch that csrc/python/shortcuts calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops import _C

from . import private

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def bind(**others: Callable[..., Any]) -> None:
    """`others` are the hooks that come from the operators."""
    _C.bind_torch(
        tensor_type=Tensor,
        parameter_type=torch.nn.Parameter,
        interceptors=private.INTERCEPTORS,
        forward_ad_globals=private.FORWARD_AD_GLOBALS,
        forward_level_name=private.FORWARD_LEVEL_NAME,
        is_grad_enabled=torch.is_grad_enabled,
        is_cuda_autocasting=torch.is_autocast_enabled,
        is_cpu_autocasting=partial(torch.is_autocast_enabled, "cpu"),
        autocast_dtype=torch.get_autocast_dtype,
        has_saved_tensor_hooks=private.has_saved_tensor_hooks,
        has_storage=private.has_storage,
        is_neg=Tensor.is_neg,
        current_device=private.current_cuda_device,
        allows_tf32=allows_tf32,
        empty_cpu=private.empty_strided("cpu"),
        empty_cuda=private.empty_strided("cuda"),
        empty_like=lambda tensor, dtype: torch.empty_like(tensor, dtype=dtype),
        dtypes=(*KERNEL_DTYPES, torch.bool, torch.int32, torch.int64, torch.uint8),
        save=private.save_tensors,
        materialize=private.set_materialize_grads,
        **others,
    )
