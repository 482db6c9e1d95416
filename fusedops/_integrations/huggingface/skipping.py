"""Drops ignored tokens before the products, where the fused head does not, and stalls no GPU.

The host must learn how many tokens count. Asked at the loss, that would drain the GPU's queue. So
the labels are counted before the forward pass, and the answer is long there when it is needed.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops._spec.tokens import DEFAULT_IGNORE_INDEX
from fusedops._torch.base.private import are_transforms_active
from fusedops._torch.ops.linear.loop import has_fused_head

_MOST_COUNTED = 0.95  # of the tokens: with more, gathering them saves nothing


class LabelCount:
    """The most labels that count in any of a call's sets of them, on its way to the host."""

    def __init__(self, labels: list[Tensor]) -> None:
        counts = [(each != DEFAULT_IGNORE_INDEX).sum() for each in labels]
        self._counts = [each.to("cpu", non_blocking=True) for each in counts]
        self._events = [
            torch.cuda.current_stream(each.device).record_event() for each in labels if each.is_cuda
        ]
        self._most_labels = max(each.numel() for each in labels)

    def rows(self, target: Tensor) -> tuple[Tensor, Tensor] | None:
        """Rows that hold all the targets that count, and whether they do, on the device.

        They do unless a model makes targets out of labels that were to be ignored.
        """
        if target.numel() > self._most_labels:
            return None
        for event in self._events:
            event.synchronize()
        count = max(1, *map(int, self._counts))
        if count > _MOST_COUNTED * target.numel():
            return None
        is_ignored, rows = (target == DEFAULT_IGNORE_INDEX).to(torch.uint8).sort(stable=True)
        return rows[:count], is_ignored[count].bool()


def count_ahead(head: torch.nn.Module, labels: list[Any], limit: int) -> LabelCount | None:
    """None if the count would not be used, or can't be had."""
    if torch.compiler.is_compiling() or are_transforms_active():
        return None
    weight = next(head.parameters(), None)
    if weight is None or not weight.is_cuda or torch.cuda.is_current_stream_capturing():
        return None
    if any(type(each) is not Tensor for each in labels):
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else weight.dtype
    tokens = max([each.numel() for each in labels], default=0)
    return None if has_fused_head(weight, dtype, limit, tokens) else LabelCount(labels)
