"""Puts the operators in the place of PyTorch's own, in its dispatcher.

That reaches functions, methods, modules and names that were imported earlier alike, and no other
operator passes through here. Any call but an eager one on plain float tensors goes on to the kernel
that was there before, so a compiler's graphs and caches never depend on the switch.

The dispatcher reads its table with neither a lock nor the GIL. Removing a kernel frees it under a
thread that is about to run it, and for a moment leaves an entry that is half of each kernel. So
beside other threads the kernels stay, and pass every call on until one finds its thread alone.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._api import slices, tokens
from fusedops._torch.base import private
from fusedops._torch.base.hooks import KERNEL_DTYPES

_REDUCTIONS = ("none", "mean", "sum")

# Made here, as it imports the compiler, which must not happen under the switch's lock.
_untraced = torch.compiler.disable()

_is_on = False
_library: torch.library.Library | None = None


def _logsumexp(input: Tensor, dim: list[int], keepdim: bool = False) -> Tensor | None:
    if not dim:
        return None
    return slices.logsumexp(input, dim[0] if len(dim) == 1 else tuple(dim), keepdim)


def _softmax(
    function: Callable[..., Tensor], input: Tensor, dim: int, dtype: torch.dtype | None = None
) -> Tensor | None:
    if dtype is None and input.is_cuda and torch.is_autocast_enabled():
        dtype = input.dtype  # autocast has already had its say
    return function(input, dim, dtype) if dtype is None or dtype in KERNEL_DTYPES else None


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor | None:
    others = [target] if weight is None else [target, weight]
    # PyTorch promotes the loss to the probabilities' dtype.
    is_mixed = target.is_floating_point() and any(each.dtype != input.dtype for each in others)
    if is_mixed or label_smoothing < 0 or not _C.is_direct(*others):
        return None
    return tokens.cross_entropy(
        input, target, weight, None, ignore_index, None, _REDUCTIONS[reduction], label_smoothing
    )


# Each returns None for a call that it leaves to PyTorch.
_REPLACEMENTS: dict[str, Callable[..., Tensor | None]] = {
    "logsumexp": _logsumexp,
    "softmax.int": partial(_softmax, slices.softmax),
    "log_softmax.int": partial(_softmax, slices.log_softmax),
    "cross_entropy_loss": _cross_entropy,
}


def _kernel(name: str, key: str) -> Callable[..., Any]:
    original = torch.library.get_kernel(f"aten::{name}", key)
    replacement = _REPLACEMENTS[name]
    if not key.startswith("Autograd"):
        replacement = torch.no_grad()(replacement)  # PyTorch's own autograd may be above this

    def kernel(keys: Any, input: Tensor, *args: Any, **keywords: Any) -> Any:
        result = None
        if not _is_on:
            _remove_if_alone()
        elif input.dtype in KERNEL_DTYPES and _is_plain(input):
            result = replacement(input, *args, **keywords)
        return original.call_boxed(keys, input, *args, **keywords) if result is None else result

    # torch.compile must not try to trace this when one of its graphs calls the operator.
    return _untraced(kernel)  # type: ignore[no-any-return]


def _is_plain(input: Tensor) -> bool:
    return input.layout == torch.strided and not input.is_nested and _C.is_direct(input)


def _registered() -> torch.library.Library:
    devices = ["CPU", "CUDA"] if _C.CUDA_ARCHITECTURES else ["CPU"]
    # Inference mode skips the autograd keys. They come first: a composite operator that has a
    # kernel for a device alone has no gradient, and another thread could meet it so.
    keys = [*[f"Autograd{device}" for device in devices], *devices]
    kernels = {(name, key): _kernel(name, key) for name in _REPLACEMENTS for key in keys}
    library = torch.library.Library("aten", "IMPL")
    try:
        for (name, key), kernel in kernels.items():
            library.impl(name, kernel, key, with_keyset=True)
    except BaseException:
        private.unregister(library)
        raise
    # PyTorch would remove the kernels at exit, when daemon threads still run.
    for reference in weakref.getweakrefs(library):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.atexit = False
    return library


def _remove_if_alone() -> None:
    global _library
    # The first count is cheap. The second includes threads that `threading` did not start.
    if threading.active_count() == 1 and len(sys._current_frames()) == 1 and _library is not None:
        library, _library = _library, None
        private.unregister(library)


def turn_on() -> None:
    global _is_on, _library
    if _library is None:
        _library = _registered()
    _is_on = True


def turn_off() -> None:
    global _is_on
    _is_on = False
    _remove_if_alone()
