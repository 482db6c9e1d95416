"""A model's output without its logits, and with every other field in its place."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

_WHY = (
    "fusedops.transformers.patch builds no logits for a call with labels in training mode: "
    "for them, leave labels out, or call model.eval() or fusedops.transformers.unpatch(model)"
)


class _WithoutLogits:
    """Mixed into a ModelOutput, which would close the gap that a None leaves among its positions.

    The gap has to be the class's: accelerate, DDP and FSDP rebuild an output from its items.
    """

    stock_class: Any
    before_logits: tuple[str, ...]

    def to_tuple(self: Any) -> tuple[Any, ...]:
        values = tuple(self.values())
        if self.logits is not None:
            return values
        at = len([name for name in self.before_logits if getattr(self, name) is not None])
        return (*values[:at], None, *values[at:])

    def __getitem__(self: Any, key: Any) -> Any:
        if isinstance(key, str) and key == "logits" and self.logits is None:
            raise KeyError(_WHY)
        return self.stock_class.__getitem__(self, key)

    def __repr__(self: Any) -> str:
        return super().__repr__() + (f"  # {_WHY}" if self.logits is None else "")

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _output, (self.stock_class, dict(self.items()))


class _Classes:
    """Holds each class that was made, where torch.compile can find it by name."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _make_class(stock: Any) -> str:
    name = f"{stock.__name__}_{id(stock)}"
    if not hasattr(_Classes, name):
        names = [field.name for field in fields(stock)]
        members = {
            "__module__": f"fusedops.{stock.__module__}",
            "stock_class": stock,
            "before_logits": tuple(names[: names.index("logits")]),
        }
        setattr(_Classes, name, type(stock.__name__, (_WithoutLogits, stock), members))
    return name


def _output(stock: Any, items: dict[str, Any]) -> Any:
    return getattr(_Classes, _make_class(stock))(**items)


_output.__module__ = "fusedops.transformers"  # pickles name it


def without_logits(output: Any, classes: int) -> Any:
    """`output` holds the logits of no tokens, whose shape tells them from other fields."""
    if isinstance(output, tuple):
        values = [
            None if isinstance(value, Tensor) and value.shape[-2:] == (0, classes) else value
            for value in output
        ]
        return getattr(output, "_make", tuple)(values)  # a named tuple stays one
    items = {key: value for key, value in output.items() if key != "logits"}
    if hasattr(output, "to_tuple") and hasattr(output, "logits"):
        return _output(type(output), items)
    return type(output)(**items)
