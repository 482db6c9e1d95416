"""The records and options of the operators on logits and on a linear head."""

import sys
import warnings
from typing import Any, NamedTuple

from fusedops._C import EACH_LOSS, LOGPROBS, LOGPROBS_AND_ENTROPY, MEAN_LOSS, TOTAL_LOSS

from . import arguments
from .arguments import LARGEST_FP32
from .frameworks import is_number, is_traced_scalar

DEFAULT_IGNORE_INDEX = -100
REDUCTIONS = {"none": EACH_LOSS, "mean": MEAN_LOSS, "sum": TOTAL_LOSS}


class Form(NamedTuple):
    """What a call on logits makes, and its arguments' names."""

    is_loss: bool
    logits_name: str
    index_name: str
    is_reduced: bool = False  # to one number for all tokens
    is_mean: bool = False
    has_entropy: bool = False


# By the number in `Tokens.form`.
FORMS = {
    EACH_LOSS: Form(True, "input", "target"),
    MEAN_LOSS: Form(True, "input", "target", is_reduced=True, is_mean=True),
    TOTAL_LOSS: Form(True, "input", "target", is_reduced=True),
    LOGPROBS: Form(False, "logits", "index"),
    LOGPROBS_AND_ENTROPY: Form(False, "logits", "index", has_entropy=True),
}


class TokenStats(NamedTuple):
    """What `token_logprobs` and `linear_token_logprobs` return, in fp32 (fp64 for fp64)."""

    logprobs: Any  # shaped as the index
    lse: Any  # one for each token
    entropy: Any  # one for each token, or None unless asked for


TokenStats.__module__ = "fusedops"  # for pickles


class Tokens(NamedTuple):
    """All that a pass takes beside the logits. C reads this record and the next two by name."""

    indices: Any
    weight: Any
    scale: Any
    scale_number: float
    softcap: float  # 0 for none
    form: int
    ignore_index: int
    smoothing: float
    z_loss: float
    # For a vocabulary that is sharded over the process group of this name.
    group: str | None = None
    vocab_start: int = 0
    check_targets: bool = False
    num_classes: int | None = None


class Classes(NamedTuple):
    """The vocabulary, of which the logits hold the classes from `first` on."""

    first: int
    classes: int
    weight: Any


class Results(NamedTuple):
    """A pass that makes a gradient takes the first three's upstream gradients in their places."""

    picked: Any = None  # the loss, or each index's log-probability
    lse: Any = None
    entropy: Any = None
    stats: Any = None  # what backward needs of each token, or partial states: (fields, *tokens)
    divisor: Any = None  # of a mean


def arrays_of(tokens: Tokens) -> tuple[Any, Any, Any]:
    return tokens.indices, tokens.weight, tokens.scale


def with_arrays(tokens: Tokens, indices: Any, weight: Any, scale: Any) -> Tokens:
    """As `_replace`, in a third of the time."""
    options: list[Any]
    _, _, _, *options = tokens
    return Tokens(indices, weight, scale, *options)


def token_stats(results: Results) -> TokenStats:
    return TokenStats(results.picked, results.lse, results.entropy)


def ignored_index(tokens: Tokens) -> int | None:
    return tokens.ignore_index if FORMS[tokens.form].is_loss else None


EQUAL_SHARDS = -1  # as vocab_start
_FARTHEST_START = 2**62
_LEAST_FP64, _LEAST_FP32 = 2.0**-1022, 2.0**-126


def across(
    local: Tokens, group: str, start: int | None, check_targets: bool, num_classes: int | None
) -> Tokens:
    """Any `start` is kept, a negative one below EQUAL_SHARDS, for the exchange to report."""
    if start is None:
        start = EQUAL_SHARDS
    else:
        start = min(start, _FARTHEST_START) if start >= 0 else max(start - 1, -_FARTHEST_START)
    return local._replace(
        group=group, vocab_start=start, check_targets=check_targets, num_classes=num_classes
    )


def given_start(vocab_start: int) -> int:
    return vocab_start + 1 if vocab_start < 0 else vocab_start


def _check_fits_fp32(name: str, number: float, least: float, most: float) -> None:
    if number != 0 and not least <= abs(number) <= most:
        raise ValueError(
            f"{name} is {number:g}: expected a size from {least:g} to {most:g}, or float64 logits"
        )


def check_range(tokens: Tokens, in_fp64: bool) -> None:
    """Refuses the numbers that the arithmetic can't hold, as csrc/ops/tokens does."""
    if in_fp64:
        if 0 < tokens.softcap < _LEAST_FP64:
            raise ValueError(f"softcap is {tokens.softcap:g}: expected {_LEAST_FP64:g} or more")
    elif tokens.softcap != 0 or tokens.scale_number != 1 or tokens.z_loss != 0:
        _check_fits_fp32("softcap", tokens.softcap, _LEAST_FP32, LARGEST_FP32)
        _check_fits_fp32("scale", tokens.scale_number, 0, LARGEST_FP32)
        _check_fits_fp32("z_loss", tokens.z_loss, 0, LARGEST_FP32)


def _finite(name: str, value: Any) -> float:
    number = arguments.number(name, value)
    if not abs(number) <= sys.float_info.max:
        raise ValueError(f"{name} is {number}: expected a finite number")
    return number


def _softcap(softcap: Any) -> float:
    if softcap is None:
        return 0.0
    number = _finite("softcap", softcap)
    if number <= 0:
        raise ValueError(f"softcap is {number}: expected a positive number, or None")
    return number


def legacy_reduction(size_average: Any, reduce: Any) -> str:
    reduction = "mean" if size_average is None or size_average else "sum"
    reduction = reduction if reduce is None or reduce else "none"
    warnings.warn(
        f"size_average and reduce are deprecated: use reduction={reduction!r}", stacklevel=3
    )
    return reduction


def for_loss(
    target: Any,
    weight: Any,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
    scale: Any,
    softcap: Any,
    z_loss: Any,
) -> Tokens:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}: expected 'none', 'mean' or 'sum'")
    smoothing = arguments.number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing is {smoothing}: expected 0 to 1")
    ignored = DEFAULT_IGNORE_INDEX
    if ignore_index is not None:
        ignored = arguments.index(ignore_index, "an int", "ignore_index")
    if not -(2**63) <= ignored < 2**63:
        raise ValueError(f"ignore_index is {ignored}: expected one that fits 64 bits")
    number = 1.0
    # The compiler can read only some of NumPy's scalars. A scale can do without, as a 0-d tensor.
    if scale is not None and not is_traced_scalar(scale):
        scale, number = None, _finite("scale", scale)
    form, penalty = REDUCTIONS[reduction], _finite("z_loss", z_loss)
    return Tokens(
        target, weight, scale, number, _softcap(softcap), form, ignored, smoothing, penalty
    )


def for_logprobs(index: Any, scale: Any, softcap: Any, entropy: Any) -> Tokens:
    arguments.check_flag("entropy", entropy)
    number = 1.0
    if is_number(scale):
        scale, number = None, _finite("scale", scale)
    form = LOGPROBS_AND_ENTROPY if entropy else LOGPROBS
    return Tokens(index, None, scale, number, _softcap(softcap), form, 0, 0.0, 0.0)
