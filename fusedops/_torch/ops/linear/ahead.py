"""Results for each token on the fused head, whose forward does some of backward's work ahead.

With a frozen head it forms each token's gradient for an upstream gradient of 1, which saves a
product. With a trained one it keeps what the workspace holds, which backward need not make again.
What is kept has a size that only a real call knows, so that serves eager calls on plain tensors.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.linear import Gradients, Needs
from fusedops._spec.tokens import FORMS, Results, Tokens, arrays_of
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
        kept = workspace(input, kept_bytes)
        loop.run(head, tokens, results, Gradients(), is_backward=False, kept=kept)
        ctx.is_spoilt = False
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
        if not ctx.is_spoilt and not torch.is_grad_enabled() and _are_direct(input, *pulled):
            ctx.is_spoilt = True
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


def _needs(head: Head, tokens: Tokens, dtype: torch.dtype) -> tuple[Needs, Results] | None:
    """With results to ask by. None where C can't be asked, or need not be."""
    if head.dtype != torch.bfloat16 or not _are_direct(
        head.input, head.weight, head.bias, *arrays_of(tokens)
    ):
        return None
    results = passes.allocate_results(head.input, head.input.shape[:-1], tokens, dtype, True)
    return loop.needs_of_forward(head, tokens, results), results


def is_fused(head: Head, tokens: Tokens, dtype: torch.dtype) -> bool:
    asked = _needs(head, tokens, dtype)
    return asked is not None and asked[0].is_fused


def forms_input(head: Head, tokens: Tokens, dtype: torch.dtype) -> bool:
    """Whether forward should, with a frozen head."""
    if torch.compiler.is_compiling():  # it can't ask, and a wrong guess costs no product
        has_one_index = tokens.indices.ndim < head.input.ndim
        is_plain = tokens.group is None and not private.are_transforms_active()
        return head.input.is_cuda and head.dtype == torch.bfloat16 and has_one_index and is_plain
    asked = _needs(head, tokens, dtype)
    return asked is not None and asked[0].kept_bytes > 0 and not private.has_saved_tensor_hooks()


def try_keeping(head: Head, tokens: Tokens, dtype: torch.dtype) -> Results | None:
    """For a trained head. None unless it is such a call."""
    asked = None if FORMS[tokens.form].is_reduced else _needs(head, tokens, dtype)
    # Checkpointing would do the early work twice, and offloading would move a whole workspace.
    if asked is None or asked[0].kept_bytes == 0 or private.has_saved_tensor_hooks():
        return None
    needs, results = asked
    call = head, tokens, results, needs.kept_bytes
    return Results(*FusedLinearTokens.apply(head.input, head.weight, head.bias, call))
