"""A model's output without its logits, and with every other field in its place."""

from dataclasses import fields
from typing import Any

import torch

from .absent import Absent

WHY = (
    "fusedops.transformers.patch builds no logits for a call with labels in training mode, or "
    "with evaluation=True in eval() mode: for them, leave labels out, or call model.eval() or "
    "fusedops.transformers.unpatch(model)"
)


class _WithoutLogits:
    """Mixed into a ModelOutput, which would close the gap that a None leaves among its positions.

    The gap has to be the class's: accelerate, DDP and FSDP rebuild an output from its items.
    """

    stock_class: Any
    field_names: tuple[str, ...]
    gaps: tuple[str, ...]  # the fields that would hold logits

    def __post_init__(self: Any) -> None:
        self.stock_class.__post_init__(self)
        if not torch.compiler.is_compiling():
            for name in self._absent():
                del vars(self)[name]  # which leaves the class's Absent

    def _absent(self: Any) -> list[str]:
        return [name for name in self.gaps if name not in self.keys()]

    def to_tuple(self: Any) -> tuple[Any, ...]:
        values = list(self.values())
        absent = self._absent()
        shown = [name for name in self.field_names if name in absent or name in self.keys()]
        for name in absent:
            values.insert(shown.index(name), None)
        return tuple(values)

    def __getitem__(self: Any, key: Any) -> Any:
        if isinstance(key, str) and key in self._absent():
            raise KeyError(WHY)
        return self.stock_class.__getitem__(self, key)

    def __repr__(self: Any) -> str:
        return super().__repr__() + (f"  # {WHY}" if self._absent() else "")

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _output, (self.stock_class, dict(self.items()), self.gaps)


class _Classes:
    """Holds each class that was made, where torch.compile can find it by name."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _make_class(stock: Any, gaps: tuple[str, ...]) -> str:
    name = "_".join([stock.__name__, str(id(stock)), *gaps])
    if not hasattr(_Classes, name):
        members = {
            "__module__": f"fusedops.{stock.__module__}",
            "stock_class": stock,
            "field_names": tuple(field.name for field in fields(stock)),
            "gaps": gaps,
            **dict.fromkeys(gaps, Absent(WHY)),
        }
        setattr(_Classes, name, type(stock.__name__, (_WithoutLogits, stock), members))
    return name


def _output(stock: Any, items: dict[str, Any], gaps: tuple[str, ...] = ("logits",)) -> Any:
    return getattr(_Classes, _make_class(stock, gaps))(
        **items, **{name: None for name in gaps if name not in items}
    )


_output.__module__ = "fusedops.transformers"  # pickles name it


def without_logits(output: Any, absent: type) -> Any:
    """`output` holds an instance of `absent` wherever it would hold logits."""
    if isinstance(output, tuple):
        values = [None if isinstance(value, absent) else value for value in output]
        return getattr(output, "_make", tuple)(values)  # a named tuple stays one
    if not isinstance(output, dict):
        return output
    items = {key: value for key, value in output.items() if not isinstance(value, absent)}
    gaps = tuple([key for key in output if key not in items])
    if hasattr(output, "to_tuple"):
        return _output(type(output), items, gaps) if gaps else output
    return type(output)(**items)
