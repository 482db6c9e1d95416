"""The records and options of the operators on logits and on a linear head."""

import sys
import warnings
from typing import Any, NamedTuple

from fusedops import _C
from fusedops._C import EACH_LOSS, LOGPROBS, LOGPROBS_AND_ENTROPY, MEAN_LOSS, TOTAL_LOSS

from . import arguments
from .arguments import LARGEST_FP32
from .frameworks import is_number, is_tensor, is_traced_scalar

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
    """What `token_logprobs` and `linear_token_logprobs` return, in fp32 (fp64 for fp64).

    >>> import torch, fusedops
    >>> logprobs, lse, entropy = fusedops.token_logprobs(torch.zeros(1, 2), torch.tensor([0]))
    >>> logprobs, lse, entropy
    (tensor([-0.6931]), tensor([0.6931]), None)
    """

    logprobs: Any  # shaped as the index
    lse: Any  # one for each token
    entropy: Any  # one for each token, or None unless asked for


TokenStats.__module__ = "fusedops"  # for pickles


class Tokens(NamedTuple):
    """All that a pass takes beside the logits. C reads this record and the next two by name."""

    indices: Any
    weight: Any
    scale: Any
    token_weight: Any
    mask: Any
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
    details: int = 0  # bit i asks for detail i of DETAILS
    has_ignored: bool = False  # whether log-probabilities heed ignore_index
    unrounded: bool = False  # whether a linear loss keeps its logits in fp32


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
    argmax: Any = None
    mean_logit: Any = None
    log_sum_sq_probs: Any = None
    entropy_detail: Any = None


# Each one's field in Results, in the order of csrc/core/token_job.h.
DETAILS = {
    "argmax": "argmax",
    "mean_logit": "mean_logit",
    "log_sum_sq_probs": "log_sum_sq_probs",
    "entropy": "entropy_detail",
}


def detail_fields(tokens: Any) -> list[str]:
    """Those of Results that a call fills."""
    return [field for bit, field in enumerate(DETAILS.values()) if tokens.details >> bit & 1]


def details_of(results: Any, tokens: Any) -> dict[str, Any]:
    return {field: getattr(results, field) for field in detail_fields(tokens)}


def returned(usual: Any, results: Any, details: Any) -> Any:
    """What a public function gives."""
    if not details:
        return usual
    return usual, {name: getattr(results, DETAILS[name]) for name in details}


def _counts_classes(tokens: Tokens) -> bool:
    return tokens.mask is not None and tokens.weight is not None and bool(tokens.smoothing)


def stats_fields(tokens: Tokens) -> int:
    """As csrc/ops/tokens counts them, here and below."""
    has_extra = FORMS[tokens.form].has_entropy or tokens.smoothing
    is_weighted = tokens.token_weight is not None
    return _C.STAT_EXTRA + bool(has_extra) + _counts_classes(tokens) + is_weighted


def partial_fields(tokens: Tokens, picks: int) -> int:
    describes = tokens.details or _counts_classes(tokens)
    return _C.PARTIAL_FIELDS + picks + (_C.DETAIL_FIELDS if describes else 0)


def arrays_of(tokens: Tokens) -> tuple[Any, Any, Any, Any, Any]:
    return tokens.indices, tokens.weight, tokens.scale, tokens.token_weight, tokens.mask


def with_arrays(
    tokens: Tokens, indices: Any, weight: Any, scale: Any, token_weight: Any, mask: Any
) -> Tokens:
    """As `_replace`, in a third of the time."""
    options: list[Any]
    _, _, _, _, _, *options = tokens
    return Tokens(indices, weight, scale, token_weight, mask, *options)


def token_stats(results: Results) -> TokenStats:
    return TokenStats(results.picked, results.lse, results.entropy)


def keeps_fp32_logits(tokens: Tokens) -> bool:
    return tokens.unrounded or not FORMS[tokens.form].is_loss


def ignored_index(tokens: Tokens) -> int | None:
    return tokens.ignore_index if tokens.has_ignored or FORMS[tokens.form].is_loss else None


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


def check_factor(name: str, number: float, in_fp64: bool) -> None:
    if not in_fp64:
        _check_fits_fp32(name, number, 0, LARGEST_FP32)


def check_invertible(name: str, number: float, in_fp64: bool) -> None:
    if not in_fp64:
        _check_fits_fp32(name, number, _LEAST_FP32, LARGEST_FP32)
    elif 0 < number < _LEAST_FP64:
        raise ValueError(f"{name} is {number:g}: expected {_LEAST_FP64:g} or more")


def check_range(tokens: Any, in_fp64: bool) -> None:
    """Refuses the numbers that the arithmetic can't hold, as csrc/ops/checks.c does."""
    if tokens.softcap != 0 or tokens.scale_number != 1 or tokens.z_loss != 0:
        check_invertible("softcap", tokens.softcap, in_fp64)
        check_factor("scale", tokens.scale_number, in_fp64)
        check_factor("z_loss", tokens.z_loss, in_fp64)


def finite(name: str, value: Any) -> float:
    number = arguments.number(name, value)
    if not abs(number) <= sys.float_info.max:
        raise ValueError(f"{name} is {number}: expected a finite number")
    return number


def cap_of(softcap: Any, name: str = "softcap") -> float:
    if softcap is None:
        return 0.0
    number = finite(name, softcap)
    if number <= 0:
        raise ValueError(f"{name} is {number}: expected a positive number, or None")
    return number


def legacy_reduction(size_average: Any, reduce: Any) -> str:
    reduction = "mean" if size_average is None or size_average else "sum"
    reduction = reduction if reduce is None or reduce else "none"
    warnings.warn(
        f"size_average and reduce are deprecated: use reduction={reduction!r}", stacklevel=3
    )
    return reduction


def _ignore_index(given: Any) -> int:
    ignored = arguments.index(given, "an int", "ignore_index")
    if not -(2**63) <= ignored < 2**63:
        raise ValueError(f"ignore_index is {ignored}: expected one that fits 64 bits")
    return ignored


def detail_bits(names: Any, is_loss: bool) -> int:
    if not isinstance(names, (tuple, list)):
        raise TypeError(
            f"details is of type {arguments.type_name(names)}: expected a tuple of names"
        )
    bits, known = 0, list(DETAILS) if is_loss else list(DETAILS)[:-1]
    for name in names:
        if not isinstance(name, str) or name not in known:
            wanted = ", ".join(map(repr, known)) + ("" if is_loss else ", or else entropy=True")
            raise ValueError(f"details has {name!r}: expected {wanted}")
        bits |= 1 << known.index(name)
    return bits


def _with_details(tokens: Tokens, names: Any) -> Tokens:
    bits = detail_bits(names, FORMS[tokens.form].is_loss)
    return tokens._replace(details=bits) if bits else tokens


def form_of(reduction: Any) -> int:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}: expected 'none', 'mean' or 'sum'")
    return REDUCTIONS[reduction]


def for_loss(
    target: Any,
    weight: Any,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
    scale: Any,
    softcap: Any,
    z_loss: Any,
    token_weight: Any = None,
    mask: Any = None,
    details: Any = (),
) -> Tokens:
    form = form_of(reduction)
    smoothing = arguments.number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing is {smoothing}: expected 0 to 1")
    ignored = DEFAULT_IGNORE_INDEX if ignore_index is None else _ignore_index(ignore_index)
    number = 1.0
    # The compiler can read only some of NumPy's scalars. A scale can do without, as a 0-d tensor.
    if scale is not None and not is_traced_scalar(scale) and not _is_scale_array(scale):
        scale, number = None, finite("scale", scale)
    penalty, cap = finite("z_loss", z_loss), cap_of(softcap)
    tokens = Tokens(
        target, weight, scale, token_weight, mask, number, cap, form, ignored, smoothing, penalty
    )
    return _with_details(tokens, details)


def _is_scale_array(scale: Any) -> bool:
    return is_tensor(scale) or (not is_number(scale) and hasattr(scale, "__dlpack__"))


def for_logprobs(
    index: Any, scale: Any, softcap: Any, entropy: Any, ignore_index: Any = None, details: Any = ()
) -> Tokens:
    arguments.check_flag("entropy", entropy)
    number = 1.0
    if is_number(scale):
        scale, number = None, finite("scale", scale)
    form = LOGPROBS_AND_ENTROPY if entropy else LOGPROBS
    tokens = Tokens(index, None, scale, None, None, number, cap_of(softcap), form, 0, 0.0, 0.0)
    if ignore_index is not None:
        tokens = tokens._replace(ignore_index=_ignore_index(ignore_index), has_ignored=True)
    return _with_details(tokens, details)
