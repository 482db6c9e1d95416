"""The operators on DTensors: the local operator on each shard, and the paths across ranks.

The front ends have checked the arguments, in their global shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._C import TOTAL_LOSS
from fusedops._spec import token_shapes
from fusedops._spec.arguments import Shape, reduced_shape, without
from fusedops._spec.slices import Scores, SliceOperator, result_shape, shape_of
from fusedops._spec.tokens import FORMS, Results, Tokens, across, arrays_of, details_of, with_arrays
from fusedops._torch.base import tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.logits import checks, composed
from fusedops._torch.ops.linear import front_end as linear
from fusedops._torch.ops.merge import front_end as merge
from fusedops._torch.ops.merge import operators as merge_operators
from fusedops._torch.ops.slices import front_end as slices
from fusedops._torch.ops.slices import logsumexp
from fusedops._torch.ops.slices.scores import Request, arithmetic_dtype
from fusedops._torch.ops.tokens import front_end as logits
from fusedops._torch.parallel.collectives import gathered, summed

from . import across_ranks
from .mesh_split import Dims, Split, gathered_whole


def _broadcast_dims(operand: Any, shape: Shape, whole: Sequence[int] = ()) -> Dims:
    sizes = () if operand is None else operand.shape
    first = len(shape) - len(sizes)
    return [
        d if size == shape[d] and d not in whole else None for d, size in enumerate(sizes, first)
    ]


def _logsumexp_across(request: Request, group: str) -> Tensor:
    """Each rank's LSE is taken against the largest score of all: rounded alone, it would give its
    rank the wrong share of the gradient."""
    working = arithmetic_dtype(request.scores, request.dtype)
    call = logsumexp.Forward(request.scores, request.dims, True, working, True)
    own, (largest, total) = logsumexp.forward(call)
    top = gathered(largest, group).amax(0)
    gradient_only = torch.where(own.isinf(), 0, own - own.detach())
    # The rounded sum has lost the small terms, which an LSE near 0 still has.
    log_total = torch.where(own.abs() < 1, own.detach() - largest, total.log())
    lse = top + across_ranks.logsumexp((largest - top) + log_total + gradient_only, group)
    return lse.to(request.dtype)


# The slice operators that can leave their slices sharded. For the others, slices are gathered.
_ACROSS_RANKS = {"logsumexp": _logsumexp_across}


def over_slices(operator: SliceOperator, request: Request) -> Any:
    (input, scale, number, bias, mask), shape, dims, keepdim, dtype, floats = request
    crosses = operator.name in _ACROSS_RANKS and tensors.has_kernel(floats) and not dtype.is_complex
    operands = [input, scale, bias, mask]
    places = [_broadcast_dims(each, shape, () if crosses else dims) for each in operands]
    split = Split(operands, list(zip(operands, places, strict=True)), dims)
    input, scale, bias, mask = map(split.local, operands, places)
    scores = Scores(input, scale, number, bias, mask)
    floats = [each for each in (input, scale, bias) if each is not None]
    local = Request(scores, shape_of(scores), dims, True, dtype, floats)
    if split.reducing_group is None:
        result = slices.run(operator, local)
    else:
        result = _ACROSS_RANKS[operator.name](local, split.reducing_group)
    kept: Dims = [None if operator.reduces and d in dims else d for d in range(len(shape))]
    if operator.reduces and not keepdim and dims:
        result, kept = result.squeeze(dims), [d for d in kept if d is not None]
    return split.whole(result, kept, result_shape(operator, shape, dims, keepdim))


def merge_attention(call: merge_operators.Forward) -> tuple[Any, Any]:
    dim, base, dtype, parts = call
    shape = tuple(parts[0].shape)
    rows = list(range(len(shape) - 1))
    split = Split(parts, [(parts[0], [*rows, None])], [dim])
    outputs, lses = merge_operators.halves([split.local(each, rows) for each in parts])
    group = split.reducing_group
    if group is not None:  # a rank's own merge is rounded no further until the ranks' are added
        outputs = (outputs[0].to(working_dtype(dtype)),)
    own_dtype = tensors.autocast_dtype(merge.natural_dtype(outputs), outputs[0])
    output, lse = merge.run(merge_operators.Forward(dim, base, own_dtype, [*outputs, *lses]))
    if group is not None:
        output, lse = across_ranks.merge_attention(output, lse, base, dtype, group)
    rows, shape = [d for d in rows if d != dim], reduced_shape(shape, [dim], keepdim=False)
    return split.whole(output.to(dtype), rows, shape), split.whole(lse, rows, shape[:-1])


def _on_tokens(
    split: Split,
    shape: Shape,
    classes: int,
    request: logits.Request | linear.Request,
    check_targets: bool,
    run: Callable[[Tokens, torch.dtype], Any],
    own_mask: Tensor | None = None,
) -> Results:
    """The call's dims are the tokens', and then the classes."""
    tokens, dtype = request.tokens, request.dtype
    dims, form = range(len(shape)), FORMS[tokens.form]
    if check_targets or tokens.indices.is_cpu:
        # Whole, or only the ranks that hold a bad target would stop.
        tokens = checks.in_range(tokens._replace(indices=gathered_whole(tokens.indices)), classes)
    local = with_arrays(
        tokens,
        split.local(tokens.indices, dims),
        split.local(tokens.weight, []),
        split.local(tokens.scale, dims, is_summed=True),
        split.local(tokens.token_weight, dims, is_summed=True),
        own_mask,
    )
    if split.reducing_group is not None:
        local = across(local, split.reducing_group, split.uneven_start(classes), False, None)
    if form.is_reduced and split.other_groups:
        results = run(local._replace(form=TOTAL_LOSS), working_dtype(dtype))
        sums = torch.stack([results.picked, composed.divisor_of(local, results.picked.dtype)])
        for group in split.other_groups:
            sums = summed(sums, group)
        total, divisor = sums.unbind()
        loss = composed.mean_of(total, divisor.detach()) if form.is_mean else total
        results = results._replace(picked=loss.to(dtype))
    else:
        results = run(local, dtype)
    shapes = token_shapes.result_shapes(tokens.indices.shape, shape, form)
    pairs = zip(results, shapes, strict=False)
    usual = [split.whole(each, dims if len(own) else [], own) for each, own in pairs]
    details = details_of(results, tokens).items()
    return Results(*usual, **{field: split.whole(each, dims, shape) for field, each in details})


def from_logits(request: logits.Request, check_targets: bool) -> Results:
    whole, dim = request.logits, request.dim
    shape = without(whole.shape, dim)
    dims = [*range(dim), len(shape), *range(dim, len(shape))]
    split = Split([whole, *arrays_of(request.tokens)], [(whole, dims)], [len(shape)])
    own, mask = split.local(whole, dims), request.tokens.mask
    along = [None if d is None else dims[d] for d in _broadcast_dims(mask, tuple(whole.shape))]

    def run(tokens: Tokens, dtype: torch.dtype) -> Any:
        return logits.run(logits.Request(own, dim, tokens, dtype))

    return _on_tokens(
        split, shape, whole.shape[dim], request, check_targets, run, split.local(mask, along)
    )


def from_head(request: linear.Request, check_targets: bool) -> Results:
    input, weight, bias, product_dtype = request.linear
    shape = tuple(input.shape[:-1])
    dims, classes = [*range(len(shape)), None], len(shape)
    operands = [input, weight, bias, *arrays_of(request.tokens)]
    split = Split(operands, [(weight, [classes, None]), (input, dims)], [classes])
    own = linear.Linear(
        split.local(input, dims, is_summed=True),
        split.local(weight, [classes, None]),
        split.local(bias, [classes]),
        product_dtype,
    )

    def run(tokens: Tokens, dtype: torch.dtype) -> Any:
        return linear.run(request._replace(linear=own, tokens=tokens, dtype=dtype))

    return _on_tokens(split, shape, len(weight), request, check_targets, run)
