from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

# A PyTorch tensor or a DLPack capsule.
_Array: TypeAlias = Any
# Given the first array and a number of bytes, returns workspace on its device.
_Allocator: TypeAlias = Callable[[_Array, int], _Array] | None
# None stands for the current stream of the first array's framework.
_Stream: TypeAlias = int | None

# Records, whose fields are read by name. They must be stored, not computed by a property.
# indices, scale, token_weight, mask, scale_number, softcap, form, ignore_index, has_ignored,
# smoothing, z_loss, details
_Tokens: TypeAlias = Any
# first, classes, weight
_Vocabulary: TypeAlias = Any
# picked, lse, entropy, stats, divisor, and with details their four: each an array or None
_Results: TypeAlias = Any

CUDA_ARCHITECTURES: str

# The forms of a call on logits.
EACH_LOSS: int
MEAN_LOSS: int
TOTAL_LOSS: int
LOGPROBS: int
LOGPROBS_AND_ENTROPY: int

PARTIAL_FIELDS: int  # of a partial state, before each index's score
DETAIL_FIELDS: int  # that details add to it
MOST_UNSORTED_PICKS: int  # indices a token that backward takes in any order
STAT_EXTRA: int  # fields of the stats, before the one that entropy or smoothing adds
FEW_DIMS: int  # logits with more are worked on in fp64
MAX_DIMS: int
LONGEST_RECOMPUTED: int  # of the slices whose stats logsumexp does not save
LONGEST_RECOMPUTED_ACROSS: int

# A slice operator's arguments follow from its traits: see csrc/python/slices.c.
def logsumexp(
    allocator: _Allocator,
    stream: _Stream,
    input: _Array,
    scale: _Array | None,
    scale_number: float,
    bias: _Array | None,
    mask: _Array | None,
    dims: Sequence[int],
    stats: _Array | None,
    out: _Array,
    /,
) -> None: ...
def weighted_logsumexp(
    allocator: _Allocator,
    stream: _Stream,
    input: _Array,
    weights: _Array,
    dims: Sequence[int],
    stats: _Array | None,
    signs: _Array | None,
    out: _Array,
    /,
) -> None:
    """With `signs`, `out` is the log of the sum's magnitude. The stats' sum has its sign."""

def logsumexp_backward(
    allocator: _Allocator,
    stream: _Stream,
    input: _Array,
    scale: _Array | None,
    scale_number: float,
    bias: _Array | None,
    mask: _Array | None,
    dims: Sequence[int],
    stats: _Array | None,
    upstream: _Array,
    factor: _Array | None,
    factor_number: float,
    gradient: _Array,
    /,
) -> None: ...
def logsumexp_backward_sums(
    allocator: _Allocator,
    stream: _Stream,
    input: _Array,
    scale: _Array | None,
    scale_number: float,
    bias: _Array | None,
    mask: _Array | None,
    dims: Sequence[int],
    stats: _Array,
    upstream: _Array,
    to_input: _Array | None,
    to_scale: _Array | None,
    to_bias: _Array | None,
    /,
) -> None:
    """Each gradient has the scores' dims, and is summed over those where its size is 1."""

def softmax_backward_sums(
    allocator: _Allocator,
    stream: _Stream,
    result: _Array,
    log: bool,
    input: _Array | None,
    scale: _Array | None,
    scale_number: float,
    mask: _Array | None,
    dims: Sequence[int],
    stats: _Array,
    upstream: _Array,
    to_input: _Array | None,
    to_scale: _Array | None,
    to_bias: _Array | None,
    /,
) -> None:
    """The same. `stats` is room for one number a slice, in the arithmetic's dtype."""

def softmax(
    allocator: _Allocator,
    stream: _Stream,
    input: _Array,
    scale: _Array | None,
    scale_number: float,
    bias: _Array | None,
    mask: _Array | None,
    dims: Sequence[int],
    out: _Array,
    /,
) -> None: ...
def softmax_backward(
    allocator: _Allocator,
    stream: _Stream,
    result: _Array,
    mask: _Array | None,
    dims: Sequence[int],
    upstream: _Array,
    factor: _Array | None,
    factor_number: float,
    gradient: _Array,
    /,
) -> None: ...

log_softmax = softmax
log_softmax_backward = softmax_backward

# Parts are a tuple of arrays each, or with `dim` one stacked array each. `dim` is -1 for none.
def merge_attention(
    allocator: _Allocator,
    stream: _Stream,
    dim: int,
    base: float,
    outputs: tuple[_Array, ...],
    lses: tuple[_Array, ...],
    output: _Array,
    lse: _Array,
    /,
) -> None: ...

# A tuple of gradients is empty if they are not wanted. Those of the LSEs are fp32 or fp64.
def merge_attention_backward(
    allocator: _Allocator,
    stream: _Stream,
    dim: int,
    base: float,
    outputs: tuple[_Array, ...],
    lses: tuple[_Array, ...],
    output_upstream: _Array,
    lse_upstream: _Array,
    output_gradients: tuple[_Array, ...],
    lse_gradients: tuple[_Array, ...],
    /,
) -> None: ...

# The passes over logits: see csrc/ops/tokens/tokens.h. One that makes a gradient takes the
# results' upstream gradients in their places.
def tokens_forward(
    allocator: _Allocator,
    stream: _Stream,
    logits: _Array,
    dim: int,
    tokens: _Tokens,
    vocabulary: _Vocabulary,
    results: _Results,
    /,
) -> None: ...
def tokens_partial(
    allocator: _Allocator,
    stream: _Stream,
    logits: _Array,
    dim: int,
    tokens: _Tokens,
    vocabulary: _Vocabulary,
    results: _Results,
    /,
) -> None: ...
def tokens_finish(
    allocator: _Allocator,
    stream: _Stream,
    states: _Array,
    dim: int,
    tokens: _Tokens,
    vocabulary: _Vocabulary,
    results: _Results,
    /,
) -> None: ...
def tokens_backward(
    allocator: _Allocator,
    stream: _Stream,
    logits: _Array,
    dim: int,
    tokens: _Tokens,
    vocabulary: _Vocabulary,
    results: _Results,
    gradient: _Array | None,
    scale_gradient: _Array | None,
    /,
) -> None: ...

# The losses against soft targets: see csrc/ops/soft/soft.h. `soft` is a Soft of _spec/soft.py.
STATS_OF_PROBABILITIES: int
STATS_OF_TEACHER: int

def soft_loss(
    allocator: _Allocator,
    stream: _Stream,
    logits: _Array,
    dim: int,
    soft: Any,
    loss: _Array,
    stats: _Array | None,
    count: _Array | None,
    /,
) -> None: ...
def soft_loss_backward(
    allocator: _Allocator,
    stream: _Stream,
    logits: _Array,
    dim: int,
    soft: Any,
    upstream: _Array,
    stats: _Array,
    count: _Array | None,
    gradient: _Array | None,
    target_gradient: _Array | None,
    scale_gradient: _Array | None,
    /,
) -> None: ...

# Raises IndexError for the first index out of range. The array must be on the CPU.
def check_indices(index: _Array, classes: int, ignore_index: int | None, name: str, /) -> None: ...

# The linear forms: see csrc/ops/linear/linear.h. `loop` is a Loop of _spec/linear.py. The first
# gives the fields of fo_linear_needs.
def linear_workspace(
    allocator: _Allocator,
    stream: _Stream,
    input: _Array,
    tokens: _Tokens,
    vocabulary: _Vocabulary,
    results: _Results,
    loop: Any,
    /,
) -> tuple[int, int, bool, int]: ...
def linear(
    allocator: _Allocator,
    stream: _Stream,
    input: _Array,
    tokens: _Tokens,
    vocabulary: _Vocabulary,
    results: _Results,
    loop: Any,
    workspace: _Array,
    /,
) -> None: ...

# These take what the two above do, with (soft, teacher, the target's gradient) after `loop`.
def linear_soft_workspace(
    allocator: _Allocator, stream: _Stream, input: _Array, /, *records: Any
) -> tuple[int, int, bool, int]: ...
def linear_soft(
    allocator: _Allocator, stream: _Stream, input: _Array, /, *records: Any
) -> None: ...
def has_fused_head(
    allocator: _Allocator, stream: _Stream, weight: _Array, dtype: str, limit: int, tokens: int, /
) -> bool: ...
def linear_rescale(
    allocator: _Allocator, stream: _Stream, gradient: _Array, factor: _Array, result: _Array, /
) -> None: ...

# See csrc/plan/chunks.h. It gives bytes_a_token, product_bytes, size, ends and holds_blocks.
def plan_chunks(
    tokens: int,
    classes: int,
    hidden: int,
    itemsize: int,
    limit: int,
    *,
    keeps_logits: bool = False,
    stages_input_gradient: bool = False,
    block_tokens: int = 0,
    widens_logits: bool = False,
) -> dict[str, Any]: ...

# For tests: `watcher` gets the shape of each product's left operand.
def watch_products(watcher: Callable[[tuple[int, int]], object] | None, /) -> None: ...

# The shortcuts: see csrc/python/shortcuts/shortcut.h. Each gives None if it declines the call.
def try_logsumexp(
    input: object,
    scale: object,
    bias: object,
    mask: object,
    dim: object,
    keepdim: object,
    dtype: object,
    /,
) -> Any: ...

try_softmax = try_logsumexp
try_log_softmax = try_logsumexp

def try_weighted_logsumexp(
    input: object, weights: object, dim: object, keepdim: object, with_signs: object, /
) -> Any: ...
def try_divergence(
    logits: object,
    teacher_logits: object,
    beta: object,
    temperature: object,
    mask: object,
    reduction: object,
    dtype: object,
    /,
) -> Any: ...
def try_merge_attention(outputs: object, lses: object, dim: object, base: object, /) -> Any: ...

# For log-probabilities, `given` is (index, entropy, ignore_index, scale, softcap), and the result
# has the fields of TokenStats. For a loss it is (target, reduction, ignore_index, scale, softcap,
# weight, label_smoothing, z_loss, token_weight, mask, dtype).
def try_cross_entropy(logits: object, /, *given: object) -> Any: ...
def try_linear_cross_entropy(
    input: object, weight: object, bias: object, limit: object, unrounded: bool, /, *given: object
) -> Any: ...

try_token_logprobs = try_cross_entropy
try_linear_token_logprobs = try_linear_cross_entropy

# The forward of a shortcut's autograd.Function. It saves the tensors, sets `ctx.options`, and gives
# the results that the shortcut has made.
def fill_node(ctx: Any, /, *operands: object) -> Any: ...

# These take what a shortcut left with its node, and an upstream gradient for each of its results.
# They give what the node's backward returns.
def try_tokens_backward(options: Any, saved: tuple[Any, ...], /, *upstream: object) -> Any: ...

try_logsumexp_backward = try_tokens_backward
try_softmax_backward = try_tokens_backward
try_log_softmax_backward = try_tokens_backward
try_merge_attention_backward = try_tokens_backward
try_linear_tokens_backward = try_tokens_backward
try_soft_loss_backward = try_tokens_backward

# Whether the kernels may take these tensors without going through PyTorch's dispatcher.
def is_direct(*tensors: object) -> bool: ...

# The hooks are listed in csrc/python/shortcuts/library.h.
def bind_torch(**hooks: object) -> None: ...
def bind_numpy(
    array_type: type,
    capsule_of: Callable[[Any], object],
    empty: Callable[[tuple[int, ...], Any], Any],
    dtypes: tuple[Any, ...],
    /,
) -> None: ...

# A capsule's shape, its dtype's name, (its address, the bytes that it spans), and whether it has a
# version, without which it can't say that it is read-only.
def describe(capsule: object, /) -> tuple[tuple[int, ...], str, tuple[int, int], bool]: ...

# These change the dtype that a capsule of 16-bit items names. NumPy's DLPack has no bfloat16.
def label_as_bfloat16(capsule: object, /) -> None: ...
def label_as_uint16(capsule: object, /) -> None: ...

# Only in a build with CUDA: see csrc/core/events.h. The event is None during graph capture.
def record_event(device: int, stream: int, /) -> object | None: ...
def event_has_ended(event: object, /) -> bool: ...
def wait_for_event(event: object, /) -> None: ...
def ignore_captures(device: int, /) -> None: ...
def memory_bytes(device: int, /) -> int: ...

# Those that the CPU back end can use here. It takes the first.
def instruction_sets() -> list[str]: ...

# For tests and tuning: see fusedops._plans. A name's place in its tuple is its number.
STRATEGIES: tuple[str | None, ...]
ACCESSES: tuple[str | None, ...]
JOINS: tuple[str | None, ...]
ERROR_LAUNCH_SHAPE: int  # with which a stand-in back end refuses a plan

def override(**choices: int) -> None: ...
def last_plan() -> dict[str, int]: ...
