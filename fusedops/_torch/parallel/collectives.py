"""torch.distributed's collectives as differentiable operators.

A value is either replicated, the same on every rank, or local. The gradient of a replicated value
is replicated and whole, as if one process had computed it. So each operator that turns one kind
into the other has for its gradient the one that turns it back.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedops._torch.base.operator import Operator
from fusedops._torch.base.private import process_group


def gather_into(gathered: Tensor, local: Tensor, group: str) -> None:
    """`gathered` is contiguous, with a first dim for the ranks."""
    # As bytes, since gloo lacks some dtypes.
    into, source = [each.reshape(-1).view(torch.uint8) for each in (gathered, local.contiguous())]
    if local.numel():
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(into, source, group=process_group(group))


def sum_in_place(values: Tensor, group: str) -> None:
    if values.numel():
        dist.all_reduce(values, group=process_group(group))


def no_forward_mode(*_: Any) -> Tensor:
    raise NotImplementedError("forward-mode AD can't cross ranks: expected reverse mode")


def _collective(
    name: str,
    shape: Callable[[Tensor, int], Any],
    launch: Callable[[Tensor, str, Tensor], Any],
    transposed: Callable[[], Operator],
    batch_dims: tuple[int, int] = (0, 0),
) -> Operator:
    def batched(_: int, dims: Any, args: Any) -> Any:
        return operator(args[0].movedim(dims[0], batch_dims[0]), args[1]), batch_dims[1]

    def save(ctx: Any, inputs: Any, _: Tensor) -> None:
        ctx.group = inputs[1]

    operator: Operator = Operator(
        f"{name}(Tensor values, str group) -> Tensor",
        allocate=lambda values, group: values.new_empty(shape(values, process_group(group).size())),
        launch=launch,
        composed=no_forward_mode,
        batched=batched,
        save=save,
        backward=lambda ctx, _, upstream: (transposed()(upstream, ctx.group), None),
    )
    return operator


# From local to replicated, and back: with a first dim for the ranks, or summed over them.
gathered: Operator = _collective(
    "gathered",
    lambda values, size: (size, *values.shape),
    lambda values, group, result: gather_into(result, values, group),
    lambda: own_part,
    (0, 1),
)
own_part: Operator = _collective(
    "own_part",
    lambda values, _: values.shape[1:],
    lambda values, group, result: result.copy_(values[process_group(group).rank()]),
    lambda: gathered,
    (1, 0),
)
summed: Operator = _collective(
    "summed",
    lambda values, _: values.shape,
    lambda values, group, result: sum_in_place(result.copy_(values), group),
    lambda: shared,
)
shared: Operator = _collective(
    "shared",
    lambda values, _: values.shape,
    lambda values, _, result: result.copy_(values),
    lambda: summed,
)
