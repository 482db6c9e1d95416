"""What the losses against soft targets share, on logits and on a linear head."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._C import EACH_LOSS
from fusedops._spec import token_shapes
from fusedops._spec.soft import ARRAYS, Soft, arrays_of, with_arrays
from fusedops._spec.tokens import FORMS, Results, details_of
from fusedops._torch.base import tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import KERNEL_DTYPES
from fusedops._torch.base.tensors import DIALECT

from . import checks, soft_composed

SCHEMA = (
    f"int form, bool has_teacher, {', '.join(f'Tensor? {name}' for name in ARRAYS)}, "
    "float scale_number, float softcap, float smoothing, float z_loss, float beta, "
    "float temperature, float teacher_scale, float teacher_softcap, int details, bool unrounded, "
    "bool skip_masked"
)


def stats_dtype(dtype: torch.dtype, first: Tensor, target: Tensor) -> torch.dtype:
    """That of the arithmetic. The two have the logits' dims, and are fp64 if these are."""
    is_wide = token_shapes.works_in_fp64(first.ndim, (dtype, first.dtype, target.dtype), DIALECT)
    return torch.float64 if is_wide else torch.float32


def divergence_dtype(operands: dict[str, Tensor], dtype: Any, out: Any) -> Any:
    for name, each in operands.items():
        if not each.is_floating_point():
            raise NotImplementedError(f"{name} has dtype {each.dtype}: expected real floats")
    default, first = working_dtype(torch.float32, *operands.values()), next(iter(operands.values()))
    return checks.result_dtype(default, first, FORMS[EACH_LOSS], dtype, out)


def has_kernel(floats: Sequence[Any], soft: Soft, classes: int, dtype: torch.dtype) -> bool:
    """PyTorch's own operators take DTensors."""
    given = [each for each in (*floats, soft.target) if each is not None]
    is_plain = not tensors.is_dtensor(*floats, *arrays_of(soft))
    return is_plain and classes > 0 and dtype in KERNEL_DTYPES and tensors.has_kernel(given)


def is_trained(operand: Tensor | None) -> bool:
    return operand is not None and tensors.needs_gradient([operand])


def results_of(
    run: Callable[[Soft, torch.dtype], Any], soft: Soft, dim: int, dtype: torch.dtype
) -> Any:
    """Leaves to autograd the weights, whose gradients no kernel makes."""
    if is_trained(soft.weight):
        target = soft_composed.weighted_targets(soft, dim, working_dtype(dtype, soft.target))
        soft = soft._replace(target=target, weight=None, smoothing=0.0, class_count=None)
    if not is_trained(soft.token_weight):
        return run(soft, dtype)
    each = run(soft._replace(form=EACH_LOSS, token_weight=None), working_dtype(dtype))
    loss = soft_composed.reduced(each.picked * soft.token_weight, soft)
    return Results(loss.to(dtype), **details_of(each, soft))


def save_call(ctx: Any, soft: Soft, by_products: Sequence[Any], *others: Any) -> None:
    """The by-products are results that have no gradient. The others are saved."""
    ctx.mark_non_differentiable(*[each for each in by_products if each is not None])
    ctx.set_materialize_grads(False)
    ctx.tokens = with_arrays(soft, [None] * len(ARRAYS))
    ctx.save_for_backward(*arrays_of(soft), *others)


def saved_call(ctx: Any) -> tuple[Soft, Sequence[Any]]:
    saved = ctx.saved_tensors
    return with_arrays(ctx.tokens, saved[: len(ARRAYS)]), saved[len(ARRAYS) :]
