"""A draw's tensors, and three ways to compute it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fusedops

from . import formulas
from .draws import SLICE_OPERATORS, Draw

# From the leaves to the results.
Form = Callable[..., Sequence[Tensor]]
NUMBERS = {"scale": 0.5, "softcap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-2}
PADDING = 24  # after each row of a sliced input
KEPT_SHARE = 0.9


@dataclass
class Case:
    leaves: list[Tensor]  # what backward gives a gradient to
    constants: list[Tensor]  # the other operands that count in the floor
    ours: Form
    pytorch: Form  # as a user would write it
    reference: Form  # for leaves in fp32, from operators that are quick on any shape


def input_of(draw: Draw) -> Tensor:
    normal = partial(torch.randn, dtype=draw.dtype)
    if draw.layout == "sliced":
        return normal(draw.shape[0], draw.shape[1] + PADDING)[:, :-PADDING]
    return normal(draw.shape[::-1]).T if draw.layout == "transposed" else normal(draw.shape)


def mask_of(draw: Draw) -> Tensor:
    mask = torch.empty(draw.shape_of(draw.options["mask"]), dtype=torch.bool).bernoulli_(KEPT_SHARE)
    if draw.options["mask"] != "slice":
        mask[tuple(0 if dim in draw.dims else slice(None) for dim in range(mask.ndim))] = True
    return mask


def shared_options(draw: Draw) -> dict[str, Any]:
    options: dict[str, Any] = {name: NUMBERS[name] for name in NUMBERS if name in draw.options}
    if spread := draw.options.get("scale"):
        options["scale"] = torch.empty(draw.shape_of(spread), dtype=draw.dtype).uniform_(0.5, 1)
    if "mask" in draw.options:
        options["mask"] = mask_of(draw)
    if "fp32_out" in draw.options:
        options["dtype"] = torch.float32
    return options


def uncached(draw: Draw, options: dict[str, Any]) -> list[Tensor]:
    """An operand of one slice's size stays in the cache, so the floor has no time for it."""
    tensors = [each for each in options.values() if isinstance(each, Tensor)]
    return [each for each in tensors if each.numel() != math.prod(draw.shape_of("along"))]


def slices_case(draw: Draw) -> Case:
    leaves, options = [input_of(draw)], shared_options(draw)
    if spread := draw.options.get("bias"):
        dtype = torch.float32 if "fp32_bias" in draw.options else draw.dtype
        options["bias"] = torch.randn(draw.shape_of(spread), dtype=dtype)
    if "trained_bias" in draw.options:
        leaves.append(options.pop("bias"))
    dim = draw.dims if len(draw.dims) > 1 else draw.dims[0]

    def form(function: Callable[..., Tensor]) -> Form:
        if len(leaves) == 1:
            return lambda x: [function(x, dim, **options)]
        return lambda x, bias: [function(x, dim, bias=bias, **options)]

    return Case(
        leaves,
        uncached(draw, options),
        form(getattr(fusedops, draw.operator)),
        form(partial(formulas.slices, draw.operator)),
        form(partial(formulas.slices_reference, draw.operator)),
    )


def loss_case(draw: Draw) -> Case:
    classes, options = draw.shape[1], shared_options(draw)
    target = torch.randint(classes, draw.shape[:1] + draw.shape[2:])
    if "mask" in options:
        is_kept = options["mask"].expand(draw.shape).gather(1, target[:, None])
        target *= is_kept[:, 0]
    if "ignored" in draw.options:
        target.view(-1)[1::10] = formulas.IGNORED
    if "weight" in draw.options:
        options["weight"] = torch.empty(classes, dtype=draw.dtype).uniform_(0.1, 1)
    if "token_weight" in draw.options:
        options["token_weight"] = torch.rand(target.shape)
    if "unreduced" in draw.options:
        options["reduction"] = "none"
    functions = fusedops.cross_entropy, formulas.loss, formulas.loss_reference
    forms = [lambda x, each=each: [each(x, target, **options)] for each in functions]
    return Case([input_of(draw)], [target, *uncached(draw, options)], *forms)


def logprobs_case(draw: Draw) -> Case:
    options = shared_options(draw) | {"entropy": "entropy" in draw.options}
    index = torch.randint(draw.shape[1], draw.shape[:1] + (draw.picks,) * bool(draw.picks))

    def ours(x: Tensor) -> list[Tensor]:
        logprobs, _, entropy = fusedops.token_logprobs(x, index, **options)
        return [logprobs] if entropy is None else [logprobs, entropy]

    return Case(
        [input_of(draw)],
        [index, *uncached(draw, options)],
        ours,
        partial(formulas.logprobs, formulas.slices, index=index, **options),
        partial(formulas.logprobs, formulas.slices_reference, index=index, **options),
    )


def merge_case(draw: Draw) -> Case:
    outputs, lses = input_of(draw), torch.randn(draw.shape[:-1])
    if "heads_first" in draw.options:
        lses = lses.mT.contiguous().mT
    options = {"dim": draw.dims[0], "base": 2.0 if "base_2" in draw.options else math.e}
    ours, formula = partial(fusedops.merge_attention, **options), partial(formulas.merge, **options)
    if draw.layout != "lists":
        return Case([outputs, lses], [], ours, formula, formula)
    count = len(outputs)

    def stacking(*parts: Tensor) -> Sequence[Tensor]:
        return formula(torch.stack(parts[:count]), torch.stack(parts[count:]))

    def listing(*parts: Tensor) -> Sequence[Tensor]:
        return ours(list(parts[:count]), list(parts[count:]))

    return Case([*outputs, *lses], [], listing, stacking, stacking)


def case_of(draw: Draw, device: str) -> Case:
    makers = dict.fromkeys(SLICE_OPERATORS, slices_case) | {
        "cross_entropy": loss_case,
        "token_logprobs": logprobs_case,
        "merge_attention": merge_case,
    }
    with torch.device(device):
        case = makers[draw.operator](draw)
    case.leaves = [each.detach().requires_grad_(draw.backward) for each in case.leaves]
    return case
