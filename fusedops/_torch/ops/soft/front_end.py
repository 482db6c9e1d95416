"""The front end of the losses against soft targets, on logits."""

from typing import Any

import torch
from torch import Tensor

from fusedops._spec.arguments import without
from fusedops._spec.soft import Soft, against_probabilities, check_logits, needs_class_count
from fusedops._spec.tokens import Results, Tokens
from fusedops._torch.base import tensors
from fusedops._torch.logits import soft as shared
from fusedops._torch.logits import soft_composed

from .operators import Forward, forward


def _run(logits: Tensor, dim: int, soft: Soft, dtype: torch.dtype) -> Any:
    if not shared.has_kernel([logits], soft, logits.shape[dim], dtype):
        return soft_composed.results(logits, dim, soft, dtype)
    if needs_class_count(soft):
        counts = soft_composed.class_counts(soft.class_mask, dim, logits.shape[dim], torch.float32)
        soft = soft._replace(class_count=counts.squeeze(dim).expand(without(logits.shape, dim)))

    def results(soft: Soft, dtype: torch.dtype) -> Results:
        keep_stats = any([shared.is_trained(each) for each in (logits, soft.target, soft.scale)])
        return Results(forward(Forward(logits, dim, soft, dtype, keep_stats)).picked)

    return shared.results_of(results, soft, dim, dtype)


def cross_entropy(logits: Tensor, dim: int, checked: Tokens, dtype: torch.dtype) -> Any:
    return _run(logits, dim, against_probabilities(checked), dtype)


def divergence(logits: Tensor, soft: Soft, dtype: Any, out: Any) -> Any:
    operands = {"logits": logits, "teacher_logits": soft.target}
    for name, each in operands.items():
        tensors.check_tensor(name, each, "logits", logits)
    if soft.token_mask is not None:
        tensors.check_tensor("mask", soft.token_mask, "logits", logits)
    check_logits(logits, soft.target, soft.token_mask, tensors.DIALECT)
    dtype = shared.divergence_dtype(operands, dtype, out)
    return _run(logits, logits.ndim - 1, soft._replace(target=soft.target.detach()), dtype)
