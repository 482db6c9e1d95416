"""Runs C's loop over chunks on tensors: its workspace, and its collectives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec import linear
from fusedops._spec.linear import Gradients, Loop, Matrix, Ranks, Teacher
from fusedops._spec.soft import Soft, as_tokens
from fusedops._spec.tokens import FORMS, Classes, Tokens, keeps_fp32_logits
from fusedops._torch.base.hooks import KERNEL_DTYPES, allows_tf32, workspace
from fusedops._torch.base.private import process_group
from fusedops._torch.logits import passes
from fusedops._torch.parallel.collectives import sum_in_place
from fusedops._torch.parallel.vocabulary import Vocabulary

from .products import as_tensor, multiply

_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in KERNEL_DTYPES}


class Head(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    rows: Tensor | None  # the tokens to take, numbered flat; None for all
    dtype: torch.dtype  # of the products
    workspace_bytes: int


def _block_ends(rows: Tensor, tokens: int) -> Tensor:
    size = linear.BLOCK_TOKENS
    ends = torch.arange(size, max(tokens, 1) + size, size, device=rows.device)
    return torch.searchsorted(rows, ends).cpu()


def _ranks(group: str, vocabulary: Vocabulary, block_ends: Tensor | None) -> Ranks:
    size = process_group(group).size()

    def gather(own: Matrix, of_all: Matrix) -> None:
        states = vocabulary.exchange(as_tensor(own))
        as_tensor(of_all).view(states.shape).copy_(states)

    def add_up(values: Matrix) -> None:
        sum_in_place(as_tensor(values), group)

    return Ranks(size, gather, add_up, linear.BLOCK_TOKENS, block_ends)


def _loop_of(head: Head, tokens: Tokens, **fields: Any) -> Loop:
    _, weight, bias, rows, dtype, limit = head
    tf32 = dtype == torch.float32 and allows_tf32()
    return Loop(
        weight,
        bias,
        rows,
        _DTYPE_NAMES[dtype],
        limit,
        multiply,
        tf32=tf32,
        unrounded=keeps_fp32_logits(tokens),
        **fields,
    )


def needs_of_forward(head: Head, tokens: Tokens, results: Any) -> linear.Needs:
    """For tensors that C may view."""
    vocabulary = Vocabulary(tokens, head.weight.shape[0])
    ranks = None if tokens.group is None else _ranks(tokens.group, vocabulary, None)
    loop = _loop_of(head, tokens, ranks=ranks)
    return linear.Needs(
        *_C.linear_workspace(None, None, head.input, tokens, vocabulary, results, loop)
    )


def run(
    head: Head,
    tokens: Tokens,
    results: Any,
    gradients: Gradients,
    is_backward: bool,
    kept: Tensor | None = None,
) -> bool:
    """Backward has the upstream gradients as `results`.

    False, with nothing done, if forward is to form each token's gradient and its route can't.
    """
    input, weight, _, rows, _, limit = head
    vocabulary, ranks = Vocabulary(tokens, weight.shape[0]), None
    if is_backward:
        tokens, results = passes.with_sorted_picks(tokens, results, vocabulary, len(weight))
    if tokens.group is not None:
        has_blocks = rows is not None and not is_backward and FORMS[tokens.form].is_reduced
        ends = _block_ends(rows, tokens.indices.numel()) if has_blocks else None  # type: ignore[arg-type]
        ranks = _ranks(tokens.group, vocabulary, ends)
    loop = _loop_of(
        head, tokens, is_backward=is_backward, gradients=gradients, ranks=ranks, kept=kept
    )
    size, least, _, kept_bytes = _C.linear_workspace(
        None, None, input, tokens, vocabulary, results, loop
    )
    forms_each = not (is_backward or gradients.input is None or FORMS[tokens.form].is_reduced)
    if forms_each and kept_bytes == 0:
        return False
    exchanges = ranks is not None and not is_backward
    if exchanges and limit < least:
        vocabulary.report_workspace(limit, least)
    if exchanges and gradients.input is not None:
        vocabulary.announce_input_gradient()
    _C.linear(workspace, None, input, tokens, vocabulary, results, loop, workspace(input, size))
    if exchanges:
        vocabulary.raise_own_fault()
    return True


def run_soft(
    head: Head,
    teacher: Teacher,
    soft: Soft,
    results: Any,
    gradients: Gradients,
    is_backward: bool,
    of_target: Tensor | None = None,
) -> None:
    """As `run`, against soft targets."""
    input, mask = head.input, soft.token_mask
    if mask is None:
        flags = input.new_ones((), dtype=torch.int32).expand(input.shape[:-1])
    else:
        flags = mask.to(torch.int32, memory_format=torch.contiguous_format)
    if soft.token_weight is not None:
        soft = soft._replace(token_weight=soft.token_weight.contiguous())
    tokens = as_tokens(soft, flags)
    loop = _loop_of(head, tokens, is_backward=is_backward, gradients=gradients)
    before = input, tokens, Classes(0, len(head.weight), soft.weight), results
    after = soft, teacher._replace(dtype=_DTYPE_NAMES[teacher.dtype]), of_target
    size, _, is_fused, _ = _C.linear_soft_workspace(None, None, *before, loop, *after)
    if not is_fused and skips_masked(soft):
        loop = loop._replace(rows=mask.flatten().nonzero()[:, 0])
        size, *_ = _C.linear_soft_workspace(None, None, *before, loop, *after)
    _C.linear_soft(workspace, None, *before, loop, *after, workspace(input, size))


def skips_masked(soft: Soft) -> bool:
    """Off the fused head, where the host must know how many tokens are left."""
    mask = soft.token_mask
    if mask is None or mask.is_cpu:
        return mask is not None
    return soft.skip_masked and mask.is_cuda and not torch.cuda.is_current_stream_capturing()


def has_fused_head(weight: Tensor, dtype: torch.dtype, limit: int, tokens: int) -> bool:
    """Whether a loss on that many tokens would take it, with products of `dtype`."""
    if type(weight) not in (Tensor, torch.nn.Parameter):  # C can view only its sizes
        weight = torch.empty((), dtype=torch.float32, device=weight.device).expand(weight.shape)
    return _C.has_fused_head(None, None, weight, _DTYPE_NAMES.get(dtype, ""), limit, tokens)


def rescaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """It takes over the gradient, which forward formed."""
    result = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    _C.linear_rescale(None, None, gradient, factor, result)
    return result


def makes_logits_twice(head: Head, tokens: Tokens, taken: int, of_input: bool) -> bool:
    """Across ranks, for a mean or a sum that forms gradients."""
    classes, hidden = head.weight.shape
    widens = head.dtype.itemsize == 2 and keeps_fp32_logits(tokens)
    plan = _C.plan_chunks(
        taken,
        classes,
        hidden,
        head.dtype.itemsize,
        head.workspace_bytes,
        keeps_logits=widens,
        widens_logits=widens,
        stages_input_gradient=of_input and head.rows is not None,
        block_tokens=linear.BLOCK_TOKENS,
    )
    return not plan["holds_blocks"]
