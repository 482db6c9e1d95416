"""Autograd for the calls that csrc/python/shortcuts takes, with the least Python possible.

C has made the results by the time that a node records them. Backward goes to C too, and whatever
that declines, such as create_graph or a mode, goes to the operator's own gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops import _C
from fusedops._spec.linear import Gradients
from fusedops._spec.slices import Scores
from fusedops._spec.soft import Soft
from fusedops._spec.token_shapes import class_dim
from fusedops._spec.tokens import FORMS, Tokens, with_arrays

from .base import private
from .logits.passes import Upstream, has_gradient
from .ops.linear import flops, products
from .ops.linear import operators as linear
from .ops.linear.loop import Head
from .ops.merge import operators as merge
from .ops.slices import logsumexp, softmax
from .ops.soft import operators as soft_loss
from .ops.tokens import operators as on_logits

# Takes the options, the saved tensors and the upstream gradients. Gives the operands' gradients.
General = Callable[..., Sequence[Any]]


def _function(name: str, forward: Any, backward: Any) -> Any:
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name, (torch.autograd.Function,), members)
    private.unwrap_backward(function)
    return private.bare_apply(function)  # the shortcuts have ruled out torch.func


def _node(name: str, shortcut: Any, general: General) -> Any:
    def backward(ctx: Any, *upstream: Any) -> Any:
        options, saved = ctx.options, ctx.saved_tensors
        found = None if is_dynamo_compiling() else shortcut(options, saved, *upstream)
        return found or tuple(general(options, saved, *upstream))

    return _function(name, _C.fill_node, backward)


def _of_slices(gradients: Callable[..., Any]) -> General:
    def general(options: Any, saved: Any, upstream: Tensor | None) -> Any:
        (*dtypes, reduced, number, shapes, _), (input, scale, bias, mask, kept) = options, saved
        if upstream is None:
            return None, None, None
        scores = Scores(input, scale, number, bias, mask)
        dims = [dim for dim in range(_C.MAX_DIMS) if reduced >> dim & 1]
        each = zip(shapes or [None] * 3, dtypes, strict=True)
        targets = [dtype and (shape, dtype) for shape, dtype in each]
        return gradients(scores, dims, kept, upstream, targets)

    return general


def _of_parts(options: Any, saved: Any, *upstream: Tensor) -> list[Any]:
    dim, base, of_outputs, of_lses = options
    call = merge.Backward(dim, base, of_outputs, of_lses, merge.Merged(*upstream), list(saved))
    return merge.gradients_of_parts(call)


def _tokens(options: Any, unrounded: bool = False) -> Tokens:
    """With no arrays."""
    *numbers, has_ignored = options
    fields: Any = (None,) * 5 + tuple(numbers)
    return Tokens(*fields, has_ignored=has_ignored, unrounded=unrounded)  # type: ignore[misc]


def _restored(tokens: Tokens, saved: Any, upstream: Any) -> tuple[list[Any], Tokens, Upstream]:
    """As the front end would have left them."""
    indices, weight, scale, token_weight, mask, stats, divisor, *operands = saved
    if scale is not None:
        scale = scale.expand(stats.shape[1:])
    if mask is not None:
        mask = mask[(None,) * (stats.ndim - mask.ndim)]
    tokens = with_arrays(tokens, indices, weight, scale, token_weight, mask)
    return operands, tokens, Upstream(stats, divisor, *upstream)


def _of_logits(options: Any, saved: Any, *upstream: Any) -> list[Any]:
    (logits,), tokens, pulled = _restored(_tokens(options), saved, upstream)
    if not has_gradient(pulled):
        return [None]
    dim = class_dim(logits.shape, FORMS[tokens.form])
    return [on_logits.gradient(on_logits.Backward(logits, dim, tokens, pulled, True, False)).logits]


def _of_soft_loss(options: Any, saved: Any, upstream: Tensor | None) -> list[Any]:
    if upstream is None:
        return [None]
    (form, has_teacher, *numbers), (logits, target, weight, mask, stats, divisor) = options, saved
    soft = Soft(form, has_teacher, target, weight, None, None, None, None, mask, *numbers)
    dim = logits.ndim - 1 if has_teacher else class_dim(logits.shape, FORMS[form])
    pulled = soft_loss.Outputs(upstream, stats, divisor)
    call = soft_loss.Backward(logits, dim, soft, pulled, True, False, False)
    return [soft_loss.gradient(call).logits]


def _record_head(ctx: Any, input: Tensor, weight: Tensor, bias: Any) -> Any:
    results = _C.fill_node(ctx)
    ctx.options, formed = ctx.options
    of_tokens, ctx.product_dtype, _, unrounded, _ = ctx.options
    ctx.tokens, ctx.is_spoilt = _tokens(of_tokens, unrounded), False
    ctx.dtypes = input.dtype, weight.dtype, None if bias is None else bias.dtype
    ctx.formed = None if formed[-1] is None else Gradients(*formed)
    return results


def _head_backward(ctx: Any, *upstream: Any) -> Any:
    given = Upstream(None, None, *upstream)
    if not has_gradient(given):
        return None, None, None
    is_wanted = ctx.needs_input_grad
    handed = linear.hand_over(ctx, is_wanted, given)
    if handed is not None:
        return tuple(handed[:3])
    saved = ctx.saved_tensors
    if not is_dynamo_compiling():
        # What forward kept of its first chunk serves once.
        usable = (*saved[:-1], None) if ctx.is_spoilt else saved
        ctx.is_spoilt = True
        found = _C.try_linear_tokens_backward(ctx.options, usable, *upstream)
        if found is not None:
            return found
    flops.join_counters()
    (input, weight, bias, _), tokens, pulled = _restored(ctx.tokens, saved, upstream)
    _, product_dtype, limit, _, _ = ctx.options
    head = Head(input, weight, bias, None, product_dtype, limit)
    found = linear.gradient(linear.Backward(head, tokens, pulled, linear.Wanted(*is_wanted), False))
    return found.input, found.weight, found.bias


HOOKS = {
    "apply_logsumexp": _node(
        "FusedLogsumexp", _C.try_logsumexp_backward, _of_slices(logsumexp.gradients)
    ),
    "apply_softmax": _node(
        "FusedSoftmax", _C.try_softmax_backward, _of_slices(partial(softmax.gradients, False))
    ),
    "apply_log_softmax": _node(
        "FusedLogSoftmax", _C.try_log_softmax_backward, _of_slices(partial(softmax.gradients, True))
    ),
    "apply_merge_attention": _node(
        "FusedMergeAttention", _C.try_merge_attention_backward, _of_parts
    ),
    "apply_tokens": _node("FusedTokens", _C.try_tokens_backward, _of_logits),
    "apply_soft_loss": _node("FusedSoftLoss", _C.try_soft_loss_backward, _of_soft_loss),
    "apply_linear_tokens": _function("FusedLinearTokens", _record_head, _head_backward),
    "multiply": products.multiply,
}
