"""One forward pass whose loss is fused: what it knows, and the loss itself."""

import math
import threading
from typing import Any

import torch
from torch import Tensor

from fusedops._api.tokens import linear_cross_entropy
from fusedops._spec.tokens import DEFAULT_IGNORE_INDEX
from fusedops._torch.ops.linear.loop import has_fused_head

from .formula import Formula
from .head import Head, refusal
from .skipping import count_ahead


class FusedCall:
    def __init__(self, model: Any, head: Head, options: dict[str, Any], labels: list[Any]) -> None:
        self._model, self._options = model, options
        self.classes, self.may_lose_weight = head.classes(), head.may_lose_weight()
        self.is_traceable, self.has_gradients = head.is_traceable(), torch.is_grad_enabled()
        self.has_reached_head = False
        self.products = self.writes = self.losses = 0
        self._ties: list[Tensor] = []
        self._limit = options["max_workspace_bytes"]
        may_count = options["skip_ignored"] is None
        self._count = count_ahead(head.module, labels, self._limit) if may_count else None

    def refusal(self, cause: str) -> ValueError:
        return refusal(self._model, cause)

    def tie(self, empty: Tensor) -> None:
        """Has the next loss's backward pass through an empty tensor, whose hooks then run."""
        if empty.requires_grad:
            self._ties.append(empty)

    def _rows(self, formula: Formula, weight: Tensor, target: Tensor, asked: dict[str, Any]) -> Any:
        is_usual = asked["ignore_index"] == DEFAULT_IGNORE_INDEX and asked["reduction"] != "none"
        if self._count is None or not is_usual or target.shape != formula.shape()[:-1]:
            return None
        if has_fused_head(weight, formula.dtype, self._limit, target.numel()):
            return None
        return self._count.rows(target.flatten())

    def _keywords(self, device: torch.device, asked: dict[str, Any]) -> dict[str, Any]:
        keywords = {**asked, **self._options}
        keywords["label_smoothing"] = keywords["label_smoothing"] or asked["label_smoothing"]
        if asked["weight"] is not None:
            keywords["weight"] = asked["weight"].to(device)
        if keywords["skip_ignored"] is None:  # on the CPU there is nothing to wait for
            keywords["skip_ignored"] = device.type == "cpu" and not torch.compiler.is_compiling()
        return keywords

    def loss(self, formula: Formula, target: Tensor, asked: dict[str, Any]) -> Tensor:
        """`asked` has the options that the model gave to `cross_entropy`."""
        input, weight, bias = formula.operands()
        device, target = weight.device, target.to(weight.device)
        taken = self._rows(formula, weight, target, asked)
        if taken is not None:
            rows, are_all = taken
            input, target = input.flatten(0, -2).index_select(0, rows), target.flatten()[rows]
        cast_to = formula.dtype if formula.is_autocast else None
        with torch.autocast(device.type, cast_to, formula.is_autocast):  # as it was in the head
            loss: Tensor = linear_cross_entropy(
                input,
                weight,
                target,
                linear_bias=bias,
                dtype=torch.promote_types(formula.dtype, torch.float32),
                **self._keywords(device, asked),
                **formula.scale_and_softcap(),
            )
        if taken is not None:
            loss = loss.where(are_all, math.nan)
        for empty in self._ties:
            loss = loss + empty.sum().to(loss)
        self._ties = []
        self.losses += 1
        return loss


class _Current(threading.local):
    def __init__(self) -> None:
        self.call: FusedCall | None = None
        self.is_in_forward = False  # of a patched model, fused or not


current = _Current()
