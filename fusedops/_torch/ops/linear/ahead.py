"""Results for each token on the fused head, whose forward does some of backward's work ahead.

With a frozen head it forms each token's gradient for an upstream gradient of 1, which saves a
product. With a trained one it keeps what the workspace holds, which backward need not make again.
What is kept has a size that only a real call knows, so this serves eager calls on plain tensors.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.linear import Gradients
from fusedops._spec.tokens import FORMS, Results, Tokens, arrays_of, ignored_index
from fusedops._torch.base import private
from fusedops._torch.base.hooks import workspace
from fusedops._torch.logits import passes

from . import flops, loop
from .loop import Head
from .operators import Backward, Wanted, gradient, like


class FusedLinearTokens(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Any, call: tuple[Head, Tokens, Results, int]
    ) -> Any:
        head, tokens, results, kept_bytes = call
        _, of_weight, of_bias, _ = ctx.needs_input_grad
        kept, formed = None, Gradients()
        if of_weight or of_bias:
            kept = workspace(input, kept_bytes)
        else:
            formed = Gradients(input.new_empty(input.shape), unit=results.stats.new_empty(()))
        loop.run(head, tokens, results, formed, is_backward=False, kept=kept)
        ctx.formed, ctx.is_first = formed.input, True
        ctx.limit = head.workspace_bytes
        # Among the saved tensors, so that backward frees it.
        passes.save_call(ctx, (input, weight, bias, kept), tokens, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *pulled: Any) -> Any:
        given = Results(*pulled)
        if not passes.has_gradient(given):
            return None, None, None, None
        (input, weight, bias, kept), tokens, upstream = passes.saved_call(ctx, given)
        head = Head(input, weight, bias, None, torch.bfloat16, ctx.limit)
        of_input, of_weight, of_bias, _ = ctx.needs_input_grad
        formed, is_first, ctx.formed, ctx.is_first = ctx.formed, ctx.is_first, None, False
        uses_ahead = is_first and not torch.is_grad_enabled() and _are_direct(input, *pulled)
        if uses_ahead and formed is not None and given.lse is None and given.entropy is None:
            return _weighted(formed, given.picked, tokens), None, None, None
        del formed
        if uses_ahead and kept is not None:
            found = Gradients(*map(like, (input, weight, bias), (of_input, of_weight, of_bias)))
            loop.run(head, tokens, upstream, found, is_backward=True, kept=kept)
        else:
            flops.join_counters()
            found = gradient(
                Backward(head, tokens, upstream, Wanted(of_input, of_weight, of_bias), False)
            )
        return found.input, found.weight, found.bias, None


def _are_direct(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    with private.without_default_device():
        return _C.is_direct(*[each for each in tensors if each is not None])


def _weighted(formed: Tensor, upstream: Tensor, tokens: Tokens) -> Tensor:
    if ignored_index(tokens) is not None:
        upstream = upstream.masked_fill(tokens.indices == tokens.ignore_index, 0)
    return formed.mul_(upstream.reshape(*formed.shape[:-1], 1))


def try_results(head: Head, tokens: Tokens, dtype: torch.dtype) -> Results | None:
    """For a call that needs a gradient. None unless it is such a call."""
    if FORMS[tokens.form].is_reduced or head.dtype != torch.bfloat16 or tokens.group is not None:
        return None
    operands = head.input, head.weight, head.bias, *arrays_of(tokens)
    # Checkpointing would do the early work twice, and offloading would move a whole workspace.
    if not _are_direct(*operands) or private.has_saved_tensor_hooks():
        return None
    results = passes.allocate_results(head.input, head.input.shape[:-1], tokens, dtype, True)
    kept_bytes = loop.bytes_to_keep(head, tokens, results)
    if kept_bytes == 0:
        return None
    return Results(
        *FusedLinearTokens.apply(
            head.input, head.weight, head.bias, (head, tokens, results, kept_bytes)
        )
    )
