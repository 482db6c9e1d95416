"""Modules. Where PyTorch has the same one, the constructor and the state_dict match."""

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._api import slices as _slices
from ._api import soft as _soft
from ._api import tokens as _tokens
from ._spec.soft import for_divergence as _for_divergence
from ._spec.tokens import for_loss as _for_loss

__all__ = [
    "CrossEntropyLoss",
    "Divergence",
    "LinearCrossEntropyLoss",
    "LogSoftmax",
    "LogSumExp",
    "Softmax",
]


class LogSumExp(torch.nn.Module):
    """`fusedops.logsumexp` over `dim`.

    >>> import torch, fusedops
    >>> fusedops.nn.LogSumExp(1)(torch.zeros(1, 2))
    tensor([0.6931])
    """

    def __init__(self, dim: int | tuple[int, ...], keepdim: bool = False) -> None:
        super().__init__()
        self.dim, self.keepdim = dim, keepdim

    def forward(
        self,
        input: Tensor,
        *,
        scale: Any = None,
        bias: Any = None,
        mask: Tensor | None = None,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        keepdims: bool | None = None,
    ) -> Tensor:
        """The keywords are those of `fusedops.logsumexp`, spelled out for torch.fx."""
        return _slices.logsumexp(
            input,
            self.dim,
            self.keepdim,
            scale=scale,
            bias=bias,
            mask=mask,
            dtype=dtype,
            out=out,
            keepdims=keepdims,
        )

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}"


def _softmax_dim(dim: int | None, input: Tensor) -> int:
    if dim is not None:
        return dim
    warnings.warn("dim is None, so PyTorch's deprecated rule picks one: give a dim", stacklevel=5)
    return (input.ndim > 1) * (input.ndim != 3)  # 0 or 1, with no branch for torch.fx to stop at


class Softmax(torch.nn.Softmax):
    """`fusedops.softmax` along `dim`.

    >>> import torch, fusedops
    >>> fusedops.nn.Softmax(0)(torch.zeros(3), mask=torch.tensor([True, True, False]))
    tensor([0.5000, 0.5000, 0.0000])
    """

    def forward(
        self,
        input: Tensor,
        *,
        scale: Any = None,
        bias: Any = None,
        mask: Tensor | None = None,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The keywords are those of `fusedops.softmax`."""
        dim = _softmax_dim(self.dim, input)
        return _slices.softmax(input, dim, dtype, scale=scale, bias=bias, mask=mask, out=out)


class LogSoftmax(torch.nn.LogSoftmax):
    """`fusedops.log_softmax` along `dim`.

    >>> import torch, fusedops
    >>> fusedops.nn.LogSoftmax(0)(torch.zeros(2))
    tensor([-0.6931, -0.6931])
    """

    def forward(
        self,
        input: Tensor,
        *,
        scale: Any = None,
        bias: Any = None,
        mask: Tensor | None = None,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The keywords are those of `fusedops.log_softmax`."""
        dim = _softmax_dim(self.dim, input)
        return _slices.log_softmax(input, dim, dtype, scale=scale, bias=bias, mask=mask, out=out)


def _options_of(module: torch.nn.Module, *more: str) -> dict[str, Any]:
    names = "weight", "ignore_index", "reduction", "label_smoothing", "scale", "softcap", "z_loss"
    return {name: getattr(module, name) for name in (*names, "check_targets", *more)}


def _shown_options(module: torch.nn.Module, kind: type) -> str:
    """The arguments of `kind` that the module keeps: its reduction, and all that are no default."""
    shown = []
    for name, parameter in inspect.signature(kind).parameters.items():
        value = getattr(module, name, parameter.default)
        if isinstance(value, Tensor):  # its values would take many lines, and a wait for its device
            shown.append(f"{name}={type(value).__name__}{list(value.shape)}")
        elif name == "reduction" or value != parameter.default:
            shown.append(f"{name}={value!r}")
    return ", ".join(shown)


def _check(module: torch.nn.Module, *more: str) -> None:
    """Reports a bad option where it was given, and not at the first call."""
    options = _options_of(module, *more)
    del options["check_targets"]
    _for_loss(None, **options)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """The keyword-only arguments are those of `fusedops.cross_entropy`.

    >>> import torch, fusedops
    >>> loss = fusedops.nn.CrossEntropyLoss(softcap=30.0)
    >>> loss
    CrossEntropyLoss(reduction='mean', softcap=30.0)
    >>> loss(torch.zeros(1, 4), torch.tensor([1]))
    tensor(1.3863)
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        scale: Any = None,
        softcap: float | None = None,
        z_loss: float = 0.0,
        check_targets: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.scale, self.softcap, self.z_loss = scale, softcap, z_loss
        self.check_targets = check_targets
        _check(self)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        return _tokens.cross_entropy(
            input, target, token_weight=token_weight, mask=mask, **_options_of(self)
        )

    def extra_repr(self) -> str:
        return _shown_options(self, CrossEntropyLoss)


class LinearCrossEntropyLoss(torch.nn.Module):
    """A head, `linear`, and its loss. `dtype` is the head's; the rest are as in the function.

    >>> import torch, fusedops
    >>> loss = fusedops.nn.LinearCrossEntropyLoss(8, 4)
    >>> loss(torch.zeros(1, 8), torch.tensor([1])).detach()
    tensor(1.3863)
    """

    details: Sequence[str] = ()  # for modules that were pickled without it

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        scale: Any = None,
        softcap: float | None = None,
        z_loss: float = 0.0,
        check_targets: bool = False,
        skip_ignored: bool = False,
        max_workspace_bytes: int | None = None,
        details: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(f"weight has shape {list(weight.shape)}: expected [{num_classes}]")
        self.register_buffer("weight", weight)
        self.num_classes, self.out_features = num_classes, tuple(out_features)
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing, self.options = label_smoothing, options
        self.scale, self.softcap, self.z_loss = scale, softcap, z_loss
        self.check_targets, self.skip_ignored = check_targets, skip_ignored
        self.max_workspace_bytes, self.details = max_workspace_bytes, details
        _check(self, "details")
        outputs = num_classes * math.prod(out_features)
        self.linear = torch.nn.Linear(in_features, outputs, bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor, *, token_weight: Tensor | None = None) -> Any:
        weight: Any = self.linear.weight
        bias: Any = self.linear.bias
        if self.out_features:
            shape = self.num_classes, *self.out_features
            weight, bias = [
                None if each is None else each.unflatten(0, shape) for each in (weight, bias)
            ]
        options = _options_of(self, "skip_ignored", "max_workspace_bytes", "options", "details")
        return _tokens.linear_cross_entropy(
            input, weight, target, linear_bias=bias, token_weight=token_weight, **options
        )

    def extra_repr(self) -> str:
        return _shown_options(self, LinearCrossEntropyLoss)


class Divergence(torch.nn.Module):
    """`fusedops.divergence`, with these options.

    >>> import torch, fusedops
    >>> fusedops.nn.Divergence(beta=0.5)(torch.zeros(1, 2), torch.tensor([[1.0, 3.0]]).log())
    tensor(0.0338)
    """

    def __init__(
        self, *, beta: float = 0.0, temperature: float = 1.0, reduction: str = "mean"
    ) -> None:
        super().__init__()
        _for_divergence(beta, temperature, None, reduction)
        self.beta, self.temperature, self.reduction = beta, temperature, reduction

    def forward(
        self,
        logits: Tensor,
        teacher_logits: Tensor,
        *,
        mask: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        options: Any = {name: getattr(self, name) for name in ("beta", "temperature", "reduction")}
        return _soft.divergence(logits, teacher_logits, mask=mask, dtype=dtype, **options)

    def extra_repr(self) -> str:
        return _shown_options(self, Divergence)
