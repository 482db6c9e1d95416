"""Logits as a formula in a head's operands, and the algebra that keeps them one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 8  # of the hidden size, for the fused head


class Formula(NamedTuple):
    """`scale * (sum(input @ weight.T) + bias)`, or with a cap, `cap * tanh` of that.

    An adapter adds a second input and weight. A method gives None if no formula has its result.
    """

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    dtype: torch.dtype  # the products'
    is_autocast: bool
    scale: float = 1.0
    cap: float | None = None
    is_transposed: bool = False  # to (batch, classes, tokens), for the loss

    def but(self, **changes: Any) -> "Formula":
        """`_replace`, whose result PyTorch 2.11's compiler can't carry across a graph break."""
        return Formula(**{**dict(zip(self._fields, self, strict=True)), **changes})

    def shape(self) -> tuple[int, ...]:
        return (*self.inputs[0].shape[:-1], self.weights[0].shape[0])

    def for_tokens(self, change: Callable[[Tensor], Tensor]) -> "Formula":
        return self.but(inputs=tuple([change(each) for each in self.inputs]))

    def for_classes(self, kept: slice) -> "Formula":
        bias = None if self.bias is None else self.bias[kept]
        return self.but(weights=tuple([each[kept] for each in self.weights]), bias=bias)

    def detached(self) -> "Formula":
        bias = None if self.bias is None else self.bias.detach()
        weights = tuple([each.detach() for each in self.weights])
        return self.for_tokens(Tensor.detach).but(weights=weights, bias=bias)

    def tanh(self) -> "Formula | None":
        return self.but(cap=1.0) if self.cap is None else None

    def times(self, factor: Any) -> "Formula | None":
        is_single = isinstance(factor, Tensor) and factor.ndim == 0
        if is_single and self.cap is not None and not factor.requires_grad:
            factor = factor.item()  # a cap is a number, so this waits if it is on a GPU
        if not isinstance(factor, Tensor):
            if factor == 0:
                return None
            if self.cap is None:
                return self.but(scale=self.scale * factor)
            return self.but(cap=self.cap * factor)
        factor = self._of_each_class(factor)
        if factor is None:
            return None
        bias = None if self.bias is None else self.bias * factor
        if is_single:  # the inputs are smaller than the weights
            return self.for_tokens(lambda each: each * factor[0]).but(bias=bias)
        weights = [(each * factor[:, None]).to(each.dtype) for each in self.weights]
        return self.but(weights=tuple(weights), bias=bias)

    def plus(self, term: Any) -> "Formula | None":
        term = self._of_each_class(term)
        if term is None:
            return None
        term = term if self.scale == 1 else term / self.scale
        return self.but(bias=term if self.bias is None else self.bias + term)

    def plus_formula(self, other: "Formula") -> "Formula | None":
        if self.cap is not None or other.cap is not None or self.shape() != other.shape():
            return None
        ratio = other.scale / self.scale
        inputs = other.inputs if ratio == 1 else tuple([each * ratio for each in other.inputs])
        both = self.but(inputs=self.inputs + inputs, weights=self.weights + other.weights)
        return both if other.bias is None else both.plus(other.bias * other.scale)

    def _of_each_class(self, operand: Any) -> Tensor | None:
        """As a vector, if it is the same for every token and no cap comes before it."""
        shape, device = self.shape(), self.weights[0].device
        if self.cap is not None:
            return None
        if not isinstance(operand, Tensor):
            return torch.full(shape[-1:], operand, device=device)
        if operand.ndim > len(shape) or any([size != 1 for size in operand.shape[:-1]]):
            return None
        # A copy, since FSDP may free a parameter before the loss.
        return operand.to(device).reshape(-1).expand(shape[-1]).clone()

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Those of one linear layer. A sum of products is one product of wider operands."""
        bias = None if self.bias is None else self.bias.to(self.dtype).contiguous()
        if len(self.inputs) == 1:
            return self.inputs[0], self.weights[0], bias
        return self._side_by_side(self.inputs), self._side_by_side(self.weights), bias

    def _side_by_side(self, parts: tuple[Tensor, ...]) -> Tensor:
        missing = -sum([each.shape[-1] for each in parts]) % _ALIGNMENT
        padding = parts[0].new_zeros((*parts[0].shape[:-1], missing))
        return torch.cat([each.to(parts[0].device, self.dtype) for each in (*parts, padding)], -1)

    def scale_and_softcap(self) -> dict[str, Any]:
        if self.cap is None:
            return {"scale": self.scale}
        return {"scale": self.scale * self.cap, "softcap": abs(self.cap)}
