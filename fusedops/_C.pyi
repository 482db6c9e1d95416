from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

# A PyTorch tensor or a DLPack capsule.
_Array: TypeAlias = Any
# Given the first array and a number of bytes, returns workspace on its device.
_Allocator: TypeAlias = Callable[[_Array, int], _Array] | None
# None stands for the current stream of the first array's framework.
_Stream: TypeAlias = int | None

CUDA_ARCHITECTURES: str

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
def softmax(
    allocator: _Allocator,
    stream: _Stream,
    input: _Array,
    scale: _Array | None,
    scale_number: float,
    bias: _Array | None,
    mask: _Array | None,
    dims: Sequence[int],
    log: bool,
    out: _Array,
    /,
) -> None: ...
def softmax_backward(
    allocator: _Allocator,
    stream: _Stream,
    result: _Array,
    mask: _Array | None,
    dims: Sequence[int],
    log: bool,
    upstream: _Array,
    factor: _Array | None,
    factor_number: float,
    gradient: _Array,
    /,
) -> None: ...

# The result, or None if the call needs the full path.
def try_logsumexp(input: object, dim: object, keepdim: object, /) -> Any: ...
def try_logsumexp_backward(input: object, upstream: object, dim: int, /) -> Any: ...
def try_softmax_backward(result: object, upstream: object, dim: int, log: bool, /) -> Any: ...
def try_softmax(input: object, dim: object, log: bool, /) -> Any: ...

# Whether the kernels may take these tensors without going through PyTorch's dispatcher.
def is_direct(*tensors: object) -> bool: ...
def bind_torch(hooks: tuple[object, ...], /) -> None: ...

# A capsule's shape, and the name of its dtype.
def describe(capsule: object, /) -> tuple[tuple[int, ...], str]: ...

# For tests and tuning: see fusedops._plans.
def override(**choices: int) -> None: ...
def last_plan() -> dict[str, int]: ...
