"""The options of the operators on logits, checked alike for every kind of array."""

import math
import warnings
from typing import Any, NamedTuple

from . import arguments as _arguments
from .arguments import type_name
from .frameworks import is_number

# As in csrc/core/token_job.h.
FORWARD, PARTIAL, FINISH, GRADIENT, FUSED = range(5)
EACH_LOSS, MEAN_LOSS, TOTAL_LOSS, LOGPROBS, LOGPROBS_AND_ENTROPY = range(5)
PARTIAL_FIELDS = 4
MOST_DIMS_IN_FP32 = 6  # FO_FEW_DIMS
MOST_DIMS = 64  # FO_MAX_DIMS

DEFAULT_IGNORE_INDEX = -100
FORMS = {"none": EACH_LOSS, "mean": MEAN_LOSS, "sum": TOTAL_LOSS}


class TokenStats(NamedTuple):
    """What `token_logprobs` and `linear_token_logprobs` return, in fp32 (fp64 for fp64)."""

    logprobs: Any  # shaped as the index
    lse: Any  # one for each token
    entropy: Any  # one for each token, or None unless asked for


class Tokens(NamedTuple):
    """All that a pass takes beside the logits. Up to `z_loss`, in the order of `_C.tokens`."""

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


KERNEL_FIELDS = Tokens._fields.index("group")
EQUAL_SHARDS = -1  # as vocab_start
_FARTHEST_START = 2**62
_LEAST_FP64, _LEAST_FP32, _MOST_FP32 = 2.0**-1022, 2.0**-126, 2.0**128 - 2.0**104


def across(
    local: Tokens, group: str, start: int | None, check_targets: bool, num_classes: int | None
) -> Tokens:
    """Any `start` is kept, a negative one below EQUAL_SHARDS, for the exchange to report."""
    if start is None:
        start = EQUAL_SHARDS
    else:
        start = min(start, _FARTHEST_START) if start >= 0 else max(start - 1, -_FARTHEST_START)
    fields: list[Any] = [*local[:KERNEL_FIELDS], group, start, check_targets, num_classes]
    return Tokens(*fields)


def given_start(vocab_start: int) -> int:
    return vocab_start + 1 if vocab_start < 0 else vocab_start


def _check_fits_fp32(name: str, number: float, least: float, most: float) -> None:
    if number != 0 and not least <= abs(number) <= most:
        raise ValueError(
            f"{name} is {number:g}: expected a size from {least:g} to {most:g}, or float64 logits"
        )


def check_range(tokens: Tokens, in_fp64: bool) -> None:
    """Refuses the numbers that the arithmetic can't hold, as csrc/ops/tokens.c does."""
    if in_fp64:
        if 0 < tokens.softcap < _LEAST_FP64:
            raise ValueError(f"softcap is {tokens.softcap:g}: expected {_LEAST_FP64:g} or more")
    elif tokens.softcap != 0 or tokens.scale_number != 1 or tokens.z_loss != 0:
        _check_fits_fp32("softcap", tokens.softcap, _LEAST_FP32, _MOST_FP32)
        _check_fits_fp32("scale", tokens.scale_number, 0, _MOST_FP32)
        _check_fits_fp32("z_loss", tokens.z_loss, 0, _MOST_FP32)


def is_loss(form: int) -> bool:
    return form < LOGPROBS


def is_reduced(form: int) -> bool:
    return form in (MEAN_LOSS, TOTAL_LOSS)


def index_name(form: int) -> str:
    return "target" if is_loss(form) else "index"


def _number(name: str, value: Any) -> float:
    if not is_number(value):
        raise TypeError(f"{name} is of type {type_name(value)}: expected a number")
    return float(value)


def _finite(name: str, value: Any) -> float:
    number = _number(name, value)
    if not -math.inf < number < math.inf:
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
    if not isinstance(reduction, str) or reduction not in FORMS:
        raise ValueError(f"reduction is {reduction!r}: expected 'none', 'mean' or 'sum'")
    smoothing = _number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing is {smoothing}: expected 0 to 1")
    ignored = DEFAULT_IGNORE_INDEX
    if ignore_index is not None:
        ignored = _arguments.index(ignore_index, "an int", "ignore_index")
    if not -(2**63) <= ignored < 2**63:
        raise ValueError(f"ignore_index is {ignored}: expected one that fits 64 bits")
    number = 1.0 if scale is None else _finite("scale", scale)
    form, penalty = FORMS[reduction], _finite("z_loss", z_loss)
    return Tokens(
        target, weight, None, number, _softcap(softcap), form, ignored, smoothing, penalty
    )


def for_logprobs(index: Any, scale: Any, softcap: Any, entropy: Any) -> Tokens:
    _arguments.check_flag("entropy", entropy)
    number = 1.0
    if is_number(scale):
        scale, number = None, _finite("scale", scale)
    form = LOGPROBS_AND_ENTROPY if entropy else LOGPROBS
    return Tokens(index, None, scale, number, _softcap(softcap), form, 0, 0.0, 0.0)
