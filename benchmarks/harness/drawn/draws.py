"""Shapes, layouts, dtypes and options that no one tuned to. A draw holds no tensor."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

Shape = tuple[int, ...]
DTYPES = [torch.bfloat16, torch.bfloat16, torch.float32, torch.float16]
LAYOUTS = ["last", "last", "last", "sliced", "first", "middle", "transposed"]
SLICE_OPERATORS = ["logsumexp", "logsumexp", "softmax", "log_softmax"]
DIM_TUPLES = [(0, 1), (0, 2), (1, 2), (1, 3), (2, 3), (0, 2, 3)]
SHORTEST_SLICED = 256


@dataclass
class Draw:
    operator: str
    dtype: torch.dtype
    layout: str
    shape: Shape
    dims: Shape
    backward: bool = False
    # Each option's name. For a tensor, the value is one of the spreads in `shape_of`.
    options: dict[str, str] = field(default_factory=dict)
    picks: int = 0  # indices a token, if they have a dim of their own

    def __str__(self) -> str:
        words = [self.operator + "+bwd" * self.backward, self.layout]
        words += ["x".join(map(str, self.shape)), "dim=" + ",".join(map(str, self.dims))]
        words += [self.dtype_name(), *self.option_names()]
        return " ".join(words + [f"x{self.picks}"] * bool(self.picks))

    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def option_names(self) -> list[str]:
        names = [f"{name}:{spread}" if spread else name for name, spread in self.options.items()]
        return names + ["picks"] * bool(self.picks)

    def shape_of(self, spread: str) -> Shape:
        every = range(len(self.shape))
        kept = [dim for dim in every if dim not in self.dims]
        shared = {
            "along": kept,
            "slice": self.dims,
            "whole": [],
            "batch": kept[:1],
            "heads": [1],
            "keys": [1, 2],
        }[spread]
        return tuple(1 if dim in shared else self.shape[dim] for dim in every)


class Drawer(random.Random):
    """Draws inputs of one to two times `least_bytes`."""

    def __init__(self, seed: int, least_bytes: float) -> None:
        super().__init__(seed)
        self.least_bytes = least_bytes

    def extent(self, low: int, high: int) -> int:
        """Log-uniform. Half are rounded to a multiple of 8, as many real sizes are."""
        size = round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))
        return size // 8 * 8 if size >= 8 and self.random() < 0.5 else size

    def elements(self, dtype: torch.dtype) -> int:
        return int(self.uniform(self.least_bytes, 2 * self.least_bytes)) // dtype.itemsize

    def one_axis(
        self, operator: str, dtype: torch.dtype, is_allowed: Callable[[str], bool]
    ) -> Draw:
        elements, layout = self.elements(dtype), self.choice(LAYOUTS)
        length = self.extent(2, min(elements, 300_000 if layout in ("last", "sliced") else 20_000))
        length = max(length, SHORTEST_SLICED) if layout == "sliced" else length
        others = max(1, elements // length)
        shape: Shape = (length, others) if layout == "first" else (others, length)
        if layout == "middle":
            inner = self.extent(2, min(100_000, others))
            shape = (max(1, others // inner), length, inner)
        if not is_allowed(layout):
            return self.one_axis(operator, dtype, is_allowed)
        return Draw(operator, dtype, layout, shape, (int(layout != "first"),))

    def input_of(self, operator: str, dtype: torch.dtype) -> Draw:
        refused = {"cross_entropy": ["first"], "token_logprobs": ["first", "middle"]}
        return self.one_axis(operator, dtype, lambda each: each not in refused.get(operator, []))

    def plain(self) -> Draw:
        """The targets are stated for this distribution, and a seed names the same draws."""
        dtype, operator = self.choice(DTYPES), self.choice([*SLICE_OPERATORS, "cross_entropy"])
        draw = self.input_of(operator, dtype)
        draw.backward = self.random() < 0.4
        if operator == "cross_entropy":
            choices = [{}] * 3 + [{"weight": ""}, {"label_smoothing": ""}]
        else:
            choices = [{}] * 4 + [{"scale": ""}, {"bias": "along"}, {"mask": "along"}]
        draw.options = self.choice(choices)
        return draw

    def wide(self) -> Draw:
        others = ["softmax", "cross_entropy", "token_logprobs", "merge_attention"]
        dtype, operator = self.choice(DTYPES), self.choice([*SLICE_OPERATORS, *others])
        backward = self.random() < 0.4
        if operator == "merge_attention":
            draw = self.parts(dtype)
        elif operator in SLICE_OPERATORS:
            draw = self.slices(operator, dtype, backward)
        else:
            draw = self.tokens(operator, dtype)
        draw.backward = backward
        return draw

    def offer(self, draw: Draw, chance: float, name: str, *spreads: str) -> None:
        if self.random() < chance:
            draw.options[name] = self.choice(spreads or [""])

    def four_dims(self, dtype: torch.dtype, *ranges: tuple[int, int]) -> Shape:
        """The last three from their ranges, innermost first, and the first from what is left."""
        left, shape = self.elements(dtype), []
        for low, high in ranges:
            shape.insert(0, self.extent(low, min(high, left // 2)))
            left //= shape[0]
        return (max(1, left), *shape)

    def slices(self, operator: str, dtype: torch.dtype, backward: bool) -> Draw:
        spreads, lot = ["along", "slice", "whole"], self.random()
        if lot < 0.3:
            shape = self.four_dims(dtype, (16, 8192), (1, 4096), (2, 64))
            draw = Draw(operator, dtype, "attention", shape, (3,))
            spreads = ["whole", "batch", "heads", "heads", "keys", "keys"]
        elif lot < 0.55 and operator == "logsumexp":
            shape = self.four_dims(dtype, (2, 1024), (2, 1024), (2, 1024))
            draw = Draw(operator, dtype, "dims", shape, self.choice(DIM_TUPLES))
        else:
            draw = self.input_of(operator, dtype)
            spreads += ["batch"] * (draw.layout == "middle")
        self.offer(draw, 0.4, "scale", "", "", "", "slice", "slice", "along", "whole")
        self.offer(draw, 0.45, "bias", *spreads)
        self.offer(draw, 0.35, "mask", *spreads)
        is_narrow, bias = dtype.itemsize == 2, draw.options.get("bias")
        self.offer(draw, 0.2 * is_narrow, "fp32_out")
        self.offer(draw, 0.25 * (is_narrow and bool(bias)), "fp32_bias")
        # One bias for a whole slice has no effect on a softmax, and only rounding as its gradient.
        has_effect = bool(bias) and (bias != "slice" or operator == "logsumexp")
        self.offer(draw, 0.5 * (backward and has_effect), "trained_bias")
        return draw

    def tokens(self, operator: str, dtype: torch.dtype) -> Draw:
        draw = self.input_of(operator, dtype)
        self.offer(draw, 0.15, "softcap")
        if operator == "token_logprobs":
            self.offer(draw, 0.4, "scale", "", "slice")
            self.offer(draw, 0.4, "entropy")
            if self.random() < 0.3:
                draw.picks = self.extent(2, min(10_000, draw.shape[1] // 8))
            return draw
        for name in ("scale", "weight", "label_smoothing", "z_loss", "token_weight", "ignored"):
            self.offer(draw, 0.2, name)
        self.offer(draw, 0.2, "mask", "along", "whole")
        self.offer(draw, 0.25, "unreduced")
        self.offer(draw, 0.3 * (dtype.itemsize == 2), "fp32_out")
        return draw

    def parts(self, dtype: torch.dtype) -> Draw:
        size = self.choice([64, 80, 96, 128, 128, 256, 512, self.extent(8, 512)])
        count, heads = self.extent(2, 64), self.extent(1, 64)
        tokens = max(1, self.elements(dtype) // (count * heads * size))
        layout = self.choice(["stacked", "stacked", "lists", "interleaved"])
        if layout == "interleaved":
            draw = Draw("merge_attention", dtype, layout, (tokens, count, heads, size), (1,))
        else:
            draw = Draw("merge_attention", dtype, layout, (count, tokens, heads, size), (0,))
            self.offer(draw, 0.25, "heads_first")
        self.offer(draw, 0.2, "base_2")
        return draw


SETS = {"plain": Drawer.plain, "wide": Drawer.wide}
