"""What TRL's DistillationTrainer asks of two heads, from `linear_divergence`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._api.soft import linear_divergence
from fusedops._torch.base import tensors

from . import heads


class Call(NamedTuple):
    """The arguments of TRL's function, by its names and in its order."""

    student_hidden_states: Tensor
    teacher_hidden_states: Tensor
    student_lm_head_weight: Tensor
    teacher_lm_head_weight: Tensor
    completion_mask: Tensor
    beta: float
    num_items_in_batch: Tensor | int | None = None
    student_lm_head_bias: Tensor | None = None
    teacher_lm_head_bias: Tensor | None = None
    student_logit_scale: float = 1.0
    teacher_logit_scale: float = 1.0
    student_final_logit_softcapping: float | None = None
    teacher_final_logit_softcapping: float | None = None
    temperature: float = 1.0


def gathered(call: Call) -> Call:
    """FSDP2 leaves the heads sharded."""
    return Call._make([each.full_tensor() if tensors.is_dtensor(each) else each for each in call])  # type: ignore[union-attr]


def _models(call: Call) -> list[Any]:
    return [
        (call.student_hidden_states, call.student_lm_head_weight, call.student_lm_head_bias),
        (call.teacher_hidden_states, call.teacher_lm_head_weight, call.teacher_lm_head_bias),
    ]


def obstacle(call: Call) -> str | None:
    """Why the call has to stay on TRL's own heads."""
    student, teacher = _models(call)
    # Nothing reads the teacher in backward, but under ZeRO-3 it is not whole in forward either.
    if hasattr(call.teacher_lm_head_weight, "ds_id") or hasattr(
        call.student_lm_head_weight, "ds_id"
    ):
        return heads.PARTITIONED
    return heads.obstacle(*student) or heads.obstacle(*teacher)


def losses(call: Call, workspace_bytes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the sum of the student's entropy, and the number of tokens."""
    (input, weight, bias), (teacher_input, teacher_weight, teacher_bias) = [
        (hidden.flatten(0, -2), *heads.beside(hidden, *head)) for hidden, *head in _models(call)
    ]
    mask = call.completion_mask.flatten() != 0
    total, seen = linear_divergence(
        input,
        weight,
        teacher_input,
        teacher_weight,
        linear_bias=bias,
        teacher_bias=teacher_bias,
        beta=call.beta,
        temperature=call.temperature,
        scale=call.student_logit_scale,
        softcap=call.student_final_logit_softcapping,
        teacher_scale=call.teacher_logit_scale,
        teacher_softcap=call.teacher_final_logit_softcapping,
        mask=mask,
        reduction="sum",
        details=("entropy",),
        max_workspace_bytes=workspace_bytes,
        skip_masked=True,
    )
    count, items = mask.sum(), call.num_items_in_batch
    divisor = items.to(total.device) if torch.is_tensor(items) else items
    return (
        total / (count.clamp(min=1) if divisor is None else divisor),
        seen["entropy"].sum(),
        count,
    )
