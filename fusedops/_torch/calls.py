"""A call on tensors: check it, run it on local tensors or over a mesh, and fill `out`."""

from typing import Any

from torch import Tensor

from fusedops._spec.linear import Model
from fusedops._spec.merge import Parts
from fusedops._spec.slices import SliceOperator
from fusedops._spec.soft import Soft, as_tokens
from fusedops._spec.tokens import Tokens, arrays_of

from .base import outs
from .base.tensors import is_dtensor
from .logits.checks import delivered, holds_probabilities
from .ops.linear import front_end as linear
from .ops.linear import soft_front_end as linear_soft
from .ops.merge import front_end as merge
from .ops.slices import front_end as slices
from .ops.soft import front_end as soft
from .ops.tokens import front_end as logits


def _on_mesh() -> Any:
    """Imported late, as torch.distributed.tensor takes a second to load."""
    import fusedops._torch.sharded.dtensors as dtensors

    return dtensors


def over_slices(
    operator: SliceOperator,
    input: Tensor,
    dim: Any,
    keepdim: bool,
    scale: Any,
    bias: Any,
    mask: Any,
    dtype: Any,
    out: Any,
) -> Any:
    request = slices.checked(operator, input, dim, keepdim, scale, bias, mask, dtype, out)
    if out is not None and slices.wrote_directly(operator, request, out):
        return out
    is_split = is_dtensor(*request.floats, mask)
    result = (_on_mesh().over_slices if is_split else slices.run)(operator, request)
    return result if out is None else outs.copied({"out": out}, [result])[0]


def merge_attention(parts: Parts) -> tuple[Any, ...]:
    call, out = merge.checked(parts), tuple(parts.outs.values())
    if out and merge.wrote_directly(call, out):
        return out
    merged = (_on_mesh().merge_attention if is_dtensor(*call.parts) else merge.run)(call)
    return tuple(outs.copied(parts.outs, merged) if out else merged)


def from_logits(input: Tensor, tokens: Tokens, dtype: Any, check_targets: bool, out: Any) -> Any:
    request = logits.checked(input, tokens, dtype, out)
    if holds_probabilities(request.tokens):
        return delivered(soft.cross_entropy(*request), tokens, out)
    run = _on_mesh().from_logits if is_dtensor(input, *arrays_of(request.tokens)) else logits.run
    return delivered(run(request, check_targets), tokens, out)


def from_head(
    input: Tensor,
    weight: Any,
    bias: Any,
    limit: int,
    tokens: Tokens,
    dtype: Any,
    check_targets: bool,
    skip_ignored: bool,
    out: Any,
) -> Any:
    head = linear.checked_linear(input, weight, bias)
    if linear.has_extra_dims(head, tokens):
        tokens, dtype = linear.with_rounding(head, tokens, dtype, out)
        return from_logits(
            linear.logits_with_extra_dims(head, tokens), tokens, dtype, check_targets, out
        )
    request = linear.checked(head, limit, tokens, dtype, skip_ignored, out)
    if holds_probabilities(request.tokens):
        return delivered(linear_soft.cross_entropy(request), tokens, out)
    is_split = is_dtensor(input, weight, bias, *arrays_of(request.tokens))
    run = _on_mesh().from_head if is_split else linear.run
    return delivered(run(request, check_targets), tokens, out)


def divergence(input: Tensor, options: Soft, dtype: Any, out: Any) -> Any:
    return delivered(soft.divergence(input, options, dtype, out), as_tokens(options), out)


def linear_divergence(
    student: Model, teacher: Model, limit: int, options: Soft, dtype: Any, out: Any
) -> Any:
    results = linear_soft.divergence(student, teacher, limit, options, dtype, out)
    return delivered(results, as_tokens(options), out)
