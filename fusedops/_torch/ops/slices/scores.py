"""What the slice operators share about input * scale + bias: its shape and its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._spec.arguments import Shape, broadcast_shape
from fusedops._torch.base.composed import working_dtype

SCHEMA = "Tensor input, Tensor? scale, float scale_number, Tensor? bias, Tensor? mask, int[] dims"
FACTOR_SCHEMA = "Tensor upstream, Tensor? factor, float factor_number, ScalarType dtype"
POSITIONS = (0, 1, 3, 4)  # of the tensors in SCHEMA


def shape_of(
    input: Tensor, scale: Tensor | None, bias: Tensor | None, mask: Tensor | None
) -> Shape:
    if scale is None and bias is None and mask is None:
        return input.shape
    named = {"input": input, "scale": scale, "bias": bias, "mask": mask}
    return broadcast_shape({name: each.shape for name, each in named.items() if each is not None})


def remember_operands(ctx: Any, inputs: tuple[Any, ...]) -> None:
    input, scale, ctx.scale_number, bias, mask, ctx.dims = inputs[:6]
    ctx.shape = shape_of(input, scale, bias, mask)
    ctx.operands = [
        None if each is None else (each.shape, each.dtype) for each in (input, scale, bias)
    ]


def operand_gradients(
    ctx: Any,
    needs: Sequence[bool],
    input: Tensor | None,
    scale: Tensor | None,
    upstream: Tensor,
    gradient_times: Callable[[Tensor | None, float, torch.dtype], Tensor],
) -> tuple[Tensor | None, ...]:
    """One for each of the operator's arguments.

    gradient_times(tensor, number, dtype) is the scores' gradient times a factor, in the broadcast
    shape. A broadcast operand's is summed from it in full precision, and freed before the next.
    """

    def gradient_of(operand: int, factor: Tensor | None, number: float) -> Tensor:
        shape, dtype = ctx.operands[operand]
        if shape == ctx.shape:
            return gradient_times(factor, number, dtype)
        working = working_dtype(dtype, upstream, input, scale)
        return gradient_times(factor, number, working).sum_to_size(shape).to(dtype)

    to_scale = gradient_of(1, input, 1.0) if needs[1] else None
    to_input = gradient_of(0, scale, ctx.scale_number) if needs[0] else None
    to_bias = None
    if needs[3]:
        shape, dtype = ctx.operands[2]
        unscaled = scale is None and ctx.scale_number == 1
        if (
            to_input is not None
            and unscaled
            and to_input.shape == ctx.shape
            and to_input.dtype
            == (dtype if shape == ctx.shape else working_dtype(dtype, upstream, input, scale))
        ):
            to_bias = to_input.sum_to_size(shape).to(dtype)
        else:
            to_bias = gradient_of(2, None, 1.0)
    return (to_input, to_scale, None, to_bias, *[None] * (len(needs) - 4))
