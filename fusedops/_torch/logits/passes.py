"""What the operators on logits and on a linear head share: their arguments, results and passes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec import token_shapes as _token_shapes
from fusedops._spec import tokens as _token_options
from fusedops._spec.arguments import Shape
from fusedops._spec.tokens import FINISH, KERNEL_FIELDS, LOGPROBS_AND_ENTROPY, MEAN_LOSS, Tokens
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import workspace
from fusedops._torch.base.operator import Operator
from fusedops._torch.ops.linear import flops
from fusedops._torch.parallel.collectives import no_forward_mode, sum_in_place
from fusedops._torch.parallel.vocabulary import Vocabulary

from . import composed as composed_tokens

# The fields of Tokens. Saved programs lack the last, so it has a default and ends each schema.
SCHEMA = (
    "Tensor index, Tensor? weight, Tensor? scale, float scale_number, float softcap, int form, "
    "int ignore_index, float smoothing, float z_loss, str? group, SymInt vocab_start, "
    "bool check_targets"
)
LAST_SCHEMA = "SymInt? num_classes=None"
FIELDS = len(Tokens._fields)
SCALE_FIELD = Tokens._fields.index("scale")
# The loss or the log-probabilities, the LSE, the entropy, the stats and the mean's divisor.
RESULTS_SCHEMA = "Tensor, Tensor?, Tensor?, Tensor?, Tensor?"
UPSTREAM_SCHEMA = (
    "Tensor? stats, Tensor? divisor, Tensor? upstream, Tensor? lse_upstream, "
    "Tensor? entropy_upstream"
)


class TokenOperator(Operator):
    """Callers and callables see all the fields of Tokens together, from position `tokens_at`."""

    def __init__(self, schema: str, tokens_at: int, **parts: Any) -> None:
        self._last_field = tokens_at + FIELDS - 1
        self._required = schema.partition("->")[0].count(",")
        super().__init__(schema, **parts)

    def _spread(self, args: Sequence[Any]) -> tuple[Any, ...]:
        at, end = self._last_field, self._required
        # The dispatcher drops a last argument that has its default.
        return *args[:at], args[end] if len(args) > end else None, *args[at:end]

    def count_flops_by(self, formula: Callable[..., int]) -> None:
        """`formula` takes the arguments and then the results, as `launch` does."""
        flops.register(
            self._registered.overloadpacket,
            lambda *args, out_val, **_: formula(*self._spread(args), out_val),
        )

    def _gather(self, args: Sequence[Any]) -> tuple[Any, ...]:
        at = self._last_field
        return *args[:at], *args[at + 1 :], args[at]


def stats_dtype(dtype: torch.dtype, logits: Tensor) -> torch.dtype:
    """That of the arithmetic, for results of `dtype`."""
    has_many_dims = logits.ndim > _token_options.MOST_DIMS_IN_FP32
    return torch.float64 if has_many_dims else working_dtype(dtype, logits)


def upstream_dtype(upstream: Sequence[Tensor | None]) -> torch.dtype:
    return working_dtype(torch.float32, *upstream)


def allocate_results(
    like: Tensor, shape: Shape, tokens: Tokens, dtype: torch.dtype, keep_stats: bool
) -> tuple[Any, ...]:
    """`like` has the logits' number of dims, and is fp64 if they are. `shape` is the tokens'."""
    working, form = stats_dtype(dtype, like), tokens.form
    _token_options.check_range(tokens, working == torch.float64)
    results: list[Tensor | None] = [
        like.new_empty(each, dtype=dtype if _token_options.is_loss(form) else working)
        for each in _token_shapes.result_shapes(tokens.indices.shape, shape, form)
    ]
    results += [None] * (5 - len(results))
    if keep_stats:
        fields = 3 if form == LOGPROBS_AND_ENTROPY or tokens.smoothing else 2
        results[3] = like.new_empty((fields, *shape), dtype=working)
        results[4] = like.new_empty((), dtype=working) if form == MEAN_LOSS else None
    return tuple(results)


def run(
    step: int,
    logits: Tensor,
    dim: int,
    tokens: Tokens,
    vocabulary: Vocabulary,
    results: Sequence[Tensor | None],
    gradient: Tensor | None = None,
    scale_gradient: Tensor | None = None,
) -> None:
    """`results` are as allocate_results makes them, or begin with their upstream gradients."""
    given: list[Any] = [
        logits,
        dim,
        tokens.indices,
        vocabulary.weight,
        *tokens[2:KERNEL_FIELDS],
        step,
    ]
    given += [vocabulary.first, vocabulary.classes, *results, gradient, scale_gradient]
    _C.tokens(workspace, None, *given)


def finish(partial: Tensor, tokens: Tokens, vocabulary: Vocabulary, results: Sequence[Any]) -> None:
    """From this rank's partial states, which are (fields, *the tokens' shape)."""
    shape = partial.shape[1:]
    states = vocabulary.exchange(partial.view(len(partial), math.prod(shape)))
    finish_states(states, shape, tokens, vocabulary, results)


def finish_states(
    states: Tensor, shape: Shape, tokens: Tokens, vocabulary: Vocabulary, results: Sequence[Any]
) -> None:
    """From every rank's, which are (ranks, fields, tokens). `shape` is the tokens'."""
    if len(shape) + 2 > _token_options.MOST_DIMS:  # so they stay flat, and the rest follow

        def flat(values: Any, at: int = 0) -> Any:
            is_shared = values is None or values.ndim == 0
            return values if is_shared else values.flatten(at, at + len(shape) - 1)

        tokens = tokens._replace(indices=flat(tokens.indices), scale=flat(tokens.scale))
        results = [*map(flat, results[:3]), flat(results[3], 1), results[4]]
    else:
        states = states.view(*states.shape[:2], *shape)
    run(FINISH, states, 0, tokens, vocabulary, results)


def sum_over_shards(gradient: Tensor | None, tokens: Tokens) -> None:
    """For an operand that every rank has whole."""
    if gradient is not None and tokens.group is not None:
        sum_in_place(gradient, tokens.group)


def _launch_verdict(width: int, *args: Any) -> None:
    tokens = Tokens(*args[:-1])
    args[-1].copy_(Vocabulary(tokens, width).verdict(tokens.indices))


def _batched_verdict(_: int, batch_dims: Sequence[Any], args: Sequence[Any]) -> Any:
    width, index, weight, *rest = args
    weight = weight if batch_dims[2] is None else weight.select(batch_dims[2], 0)
    return _verdict(width, index, weight, *rest), None


_verdict: Operator = TokenOperator(
    f"shards_verdict(SymInt width, {SCHEMA}, {LAST_SCHEMA}) -> Tensor",
    1,
    allocate=lambda _, index, *rest: index.new_empty((), dtype=torch.float32),
    launch=_launch_verdict,
    composed=no_forward_mode,
    batched=_batched_verdict,
)


def composed_results(logits: Tensor, dim: int, tokens: Tokens, dtype: torch.dtype) -> list[Any]:
    """With the same reports of bad shards as the kernels' exchange gives."""
    if tokens.group is None:
        return list(composed_tokens.results(logits, dim, tokens, dtype))
    verdict = _verdict(logits.shape[dim], *tokens[:2], None, *tokens[3:])
    results = composed_tokens.results(logits, dim, tokens, dtype)
    return [None if each is None else each * verdict.to(each.dtype) for each in results]


def save(ctx: Any, operands: Sequence[Any], tokens: Tokens, by_products: Sequence[Any]) -> None:
    """`by_products` are the results that have no gradient, from the stats on."""
    ctx.mark_non_differentiable(*[each for each in by_products if each is not None])
    ctx.set_materialize_grads(False)
    ctx.numbers = tokens[3:]
    ctx.save_for_backward(*operands, *tokens[:3], *by_products[:2])


def restore(ctx: Any) -> tuple[list[Any], Tokens, list[Any]]:
    """The operands, the tokens, and the stats with the divisor."""
    saved = list(ctx.saved_tensors)
    return saved[:-5], Tokens(*saved[-5:-2], *ctx.numbers), saved[-2:]
