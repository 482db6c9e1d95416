"""torch.distributed's collectives as differentiable operators.

A value is either replicated, the same on every rank, or local. The gradient of a replicated value
is replicated and whole, as if one process had computed it. So each operator that turns one kind
into the other has for its gradient the one that turns it back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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


class _Call(NamedTuple):
    values: Tensor
    group: str


_Collective = Callable[[Tensor, str], Tensor]


def _collective(
    name: str,
    shape: Callable[[Tensor, int], Any],
    launch: Callable[[Tensor, str, Tensor], Any],
    transposed: Callable[[], _Collective],
    batch_in: int = 0,
    batch_out: int = 0,
) -> _Collective:
    def collective(values: Tensor, group: str) -> Tensor:
        return operator(_Call(values, group))  # type: ignore[no-any-return]

    def allocate(call: _Call) -> Tensor:
        return call.values.new_empty(shape(call.values, process_group(call.group).size()))

    def batched(_: int, batch_dims: Any, call: _Call) -> Any:
        return collective(call.values.movedim(batch_dims.values, batch_in), call.group), batch_out

    def save(ctx: Any, call: _Call, _: Tensor) -> None:
        ctx.group = call.group

    operator = Operator(
        f"{name}(Tensor values, str group) -> Tensor",
        takes=_Call,
        allocate=allocate,
        launch=lambda call, result: launch(call.values, call.group, result),
        composed=no_forward_mode,
        batched=batched,
        save=save,
        backward=lambda ctx, _, upstream: {"values": transposed()(upstream, ctx.group)},
    )
    return collective


# From local to replicated, and back: with a first dim for the ranks, or summed over them.
gathered: _Collective = _collective(
    "gathered",
    lambda values, size: (size, *values.shape),
    lambda values, group, result: gather_into(result, values, group),
    lambda: own_part,
    batch_out=1,
)
own_part: _Collective = _collective(
    "own_part",
    lambda values, _: values.shape[1:],
    lambda values, group, result: result.copy_(values[process_group(group).rank()]),
    lambda: gathered,
    batch_in=1,
)
summed: _Collective = _collective(
    "summed",
    lambda values, _: values.shape,
    lambda values, group, result: sum_in_place(result.copy_(values), group),
    lambda: shared,
)
shared: _Collective = _collective(
    "shared",
    lambda values, _: values.shape,
    lambda values, _, result: result.copy_(values),
    lambda: summed,
)
