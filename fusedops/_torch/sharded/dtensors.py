"""The operators on DTensors: the local operator on each shard, and the paths across ranks.

The front ends have checked the arguments, in their global shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._api import merge as _merge
from fusedops._api import slices as _slices
from fusedops._spec import token_shapes as _token_shapes
from fusedops._spec import tokens as _token_options
from fusedops._spec.arguments import Shape, reduced_shape
from fusedops._spec.merge import LISTED
from fusedops._spec.tokens import MEAN_LOSS, TOTAL_LOSS, Tokens, is_loss, is_reduced
from fusedops._torch.base import tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.logits import composed as composed_tokens
from fusedops._torch.ops.slices.logsumexp import forward as logsumexp_operator
from fusedops._torch.ops.slices.scores import shape_of
from fusedops._torch.ops.tokens import operators as token_operators
from fusedops._torch.parallel.collectives import gathered, summed

from . import across_ranks
from .mesh_split import Dims, Split, gathered_whole


def _broadcast_dims(operand: Any, shape: Shape, whole: Sequence[int] = ()) -> Dims:
    sizes = () if operand is None else operand.shape
    first = len(shape) - len(sizes)
    return [
        d if size == shape[d] and d not in whole else None for d, size in enumerate(sizes, first)
    ]


def _split_scores(
    scores: Sequence[Any], shape: Shape, reduced: Sequence[int], whole: Sequence[int]
) -> tuple[Split, list[Any]]:
    operands = [scores[0], scores[1], scores[3], scores[4]]
    dims = [_broadcast_dims(each, shape, whole) for each in operands]
    split = Split(operands, list(zip(operands, dims, strict=True)), reduced)
    input, scale, bias, mask = map(split.local, operands, dims)
    return split, [input, scale, scores[2], bias, mask]


def _logsumexp_across(
    scores: Sequence[Any], dims: list[int], dtype: torch.dtype, group: str
) -> Tensor:
    """Each rank's LSE is taken against the largest score of all: rounded alone, it would give its
    rank the wrong share of the gradient."""
    working = working_dtype(dtype, scores[0], scores[1], scores[3])
    own, (largest, total) = logsumexp_operator(*scores, dims, True, working, True)
    top: Tensor = gathered(largest, group).amax(0)
    gradient_only = torch.where(own.isinf(), 0, own - own.detach())
    # The rounded sum has lost the small terms, which an LSE near 0 still has.
    log_total = torch.where(own.abs() < 1, own.detach() - largest, total.log())
    return top + across_ranks.logsumexp((largest - top) + log_total + gradient_only, group)


def logsumexp(*args: Any) -> tuple[Tensor, None]:
    *scores, dims, keepdim, dtype, _ = args
    shape = shape_of(scores[0], scores[1], scores[3], scores[4])
    floats = [each for each in (scores[0], scores[1], scores[3]) if each is not None]
    split, local = _split_scores(
        scores, shape, dims, () if tensors.has_kernel(floats) and not dtype.is_complex else dims
    )
    if split.reducing_group is None:
        scale = local[2] if local[1] is None else local[1]
        result = _slices.logsumexp(
            local[0], dims, True, scale=scale, bias=local[3], mask=local[4], dtype=dtype
        )
    else:
        result = _logsumexp_across(local, dims, dtype, split.reducing_group).to(dtype)
    kept: Dims = [None if d in dims else d for d in range(len(shape))]
    if not keepdim and dims:
        result, kept = result.squeeze(dims), [d for d in kept if d is not None]
    return split.whole(result, kept, reduced_shape(shape, dims, keepdim)), None


def softmax(*args: Any) -> Any:
    *scores, dims, log, dtype = args
    shape = shape_of(scores[0], scores[1], scores[3], scores[4])
    split, (input, scale, number, bias, mask) = _split_scores(scores, shape, (), dims)
    function = _slices.log_softmax if log else _slices.softmax
    scale = number if scale is None else scale
    result = function(input, dims[0] if dims else 0, dtype, scale=scale, bias=bias, mask=mask)
    return split.whole(result, range(len(shape)), shape)


def merge_attention(
    dim: int, base: float, dtype: torch.dtype, *operands: Tensor
) -> tuple[Any, Any]:
    count, shape = len(operands) // 2, tuple(operands[0].shape)
    rows = list(range(len(shape) - 1))
    split = Split(operands, [(operands[0], [*rows, None])], [dim])
    outputs = [split.local(each, rows) for each in operands[:count]]
    lses = [split.local(each, rows) for each in operands[count:]]
    group = split.reducing_group
    output: Any
    lse: Any
    if dim == LISTED:
        output, lse = _merge.merge_attention(outputs, lses, base=base)
    else:
        # A rank's own merge is rounded no further until the ranks' are added.
        parts = outputs[0] if group is None else outputs[0].to(working_dtype(dtype))
        output, lse = _merge.merge_attention(parts, lses[0], dim=dim, base=base)
    if group is not None:
        output, lse = across_ranks.merge_attention(output, lse, base, dtype, group)
    rows, shape = [d for d in rows if d != dim], reduced_shape(shape, [dim], keepdim=False)
    return split.whole(output.to(dtype), rows, shape), split.whole(lse, rows, shape[:-1])


def _on_tokens(
    split: Split,
    shape: Shape,
    classes: int,
    tokens: Tokens,
    dtype: torch.dtype,
    check_targets: bool,
    run: Callable[[Tokens, torch.dtype], Any],
) -> list[Any]:
    """The call's dims are the tokens', and then the classes."""
    dims, form = range(len(shape)), tokens.form
    if check_targets or tokens.indices.is_cpu:
        # Whole, or only the ranks that hold a bad target would stop.
        ignored = tokens.ignore_index if is_loss(form) else None
        index = token_operators.checked_target(gathered_whole(tokens.indices), classes, ignored)
        tokens = tokens._replace(indices=index)
    local = tokens._replace(
        indices=split.local(tokens.indices, dims),
        weight=split.local(tokens.weight, []),
        scale=split.local(tokens.scale, dims, is_summed=True),
    )
    if split.reducing_group is not None:
        start = split.uneven_start(classes)
        local = _token_options.across(local, split.reducing_group, start, False, None)
    if is_reduced(form) and split.other_groups:
        total = run(local._replace(form=TOTAL_LOSS), working_dtype(dtype))[0]
        sums = torch.stack([total, composed_tokens.divisor_of(local, total.dtype)])
        for group in split.other_groups:
            sums = summed(sums, group)
        loss = composed_tokens.mean_of(sums[0], sums[1].detach()) if form == MEAN_LOSS else sums[0]
        results = [loss.to(dtype)]
    else:
        results = run(local, dtype)
    shapes = _token_shapes.result_shapes(tokens.indices.shape, shape, form)
    pairs = zip(results, shapes, strict=False)
    return [*[split.whole(result, dims if own else [], own) for result, own in pairs], None][:3]


def from_logits(
    local_form: Callable[..., Any],
    logits: Tensor,
    dim: int,
    tokens: Tokens,
    dtype: torch.dtype,
    check_targets: bool,
) -> list[Any]:
    shape = _token_shapes.without(logits.shape, dim)
    dims = [*range(dim), len(shape), *range(dim, len(shape))]
    split = Split([logits, *tokens[:3]], [(logits, dims)], [len(shape)])
    own = split.local(logits, dims)

    def run(tokens: Tokens, dtype: torch.dtype) -> Any:
        return local_form(own, tokens, dtype if is_loss(tokens.form) else None, False, None)

    return _on_tokens(split, shape, logits.shape[dim], tokens, dtype, check_targets, run)


def from_head(
    local_form: Callable[..., Any],
    head: Sequence[Any],
    tokens: Tokens,
    dtype: torch.dtype,
    check_targets: bool,
    skip_ignored: bool,
) -> list[Any]:
    input, weight, bias, limit = head
    shape = tuple(input.shape[:-1])
    dims, classes = [*range(len(shape)), None], [len(shape), None]
    split = Split([*head[:3], *tokens[:3]], [(weight, classes), (input, dims)], [len(shape)])
    own = (
        split.local(input, dims, is_summed=True),
        split.local(weight, classes),
        split.local(bias, classes[:1]),
        limit,
    )

    def run(tokens: Tokens, dtype: torch.dtype) -> Any:
        return local_form(
            *own, tokens, dtype if is_loss(tokens.form) else None, False, skip_ignored, None
        )

    return _on_tokens(split, shape, len(weight), tokens, dtype, check_targets, run)
