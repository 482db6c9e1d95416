"""merge_attention's arguments and results."""

import math
from collections.abc import Sequence
from typing import Any

from .arguments import Shape, check_shape, index, number, type_name, without

LISTED = -1  # the dim of parts that are not stacked


class Parts:
    """The arrays by name: one pair if they are stacked, else a pair for each part."""

    def __init__(self, outputs: Any, lses: Any, dim: Any, base: Any, out: Any) -> None:
        if type(base) is bool:
            raise TypeError("base is of type bool: expected a number")
        self.base = base if type(base) is float else number("base", base)
        if not 1 < self.base < math.inf:
            raise ValueError(f"base is {base}: expected a number above 1")
        if out is not None and not (isinstance(out, (tuple, list)) and len(out) == 2):
            raise TypeError(f"out is of type {type_name(out)}: expected a pair (output, lse)")
        self.outs = {} if out is None else {"out[0]": out[0], "out[1]": out[1]}
        self.dim = index(dim, "an int")
        self.stacked = not isinstance(outputs, (tuple, list))
        if self.stacked == isinstance(lses, (tuple, list)):
            raise TypeError(
                f"outputs is of type {type_name(outputs)} and lses of type {type_name(lses)}: "
                "expected two stacked arrays or two lists"
            )
        if self.stacked:
            self.outputs, self.lses = {"outputs": outputs}, {"lses": lses}
            return
        if len(outputs) != len(lses) or not outputs:
            raise RuntimeError(
                f"outputs has {len(outputs)} parts and lses {len(lses)}: expected the same "
                "number, 1 or more"
            )
        if self.dim != 0:
            raise IndexError(f"dim is {dim}, but the parts are in lists: expected 0")
        self.dim = LISTED
        self.outputs = {f"outputs[{i}]": each for i, each in enumerate(outputs)}
        self.lses = {f"lses[{i}]": each for i, each in enumerate(lses)}

    def merged_shape(self, outputs: Sequence[Any], lses: Sequence[Any]) -> Shape:
        """Checks things with a shape, which stand for this call's arrays."""
        shape = tuple(outputs[0].shape)
        if len(shape) < 1 + self.stacked:
            name, wanted = (
                ("outputs", "parts, ..., D") if self.stacked else ("outputs[0]", "..., D")
            )
            raise RuntimeError(f"{name} has shape {list(shape)}: expected [{wanted}]")
        if self.stacked and not 0 <= self.dim < len(shape) - 1:
            raise IndexError(f"dim is {self.dim}: expected 0 to {len(shape) - 2}, from the left")
        for name, each in zip(self.outputs, outputs, strict=True):
            if each is not outputs[0]:
                check_shape(name, each.shape, shape)
        for name, each in zip(self.lses, lses, strict=True):
            check_shape(name, each.shape, shape[:-1])
        return without(shape, self.dim) if self.stacked else shape
