"""What is timed is first compared with a reference: its results, and its gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# It returns an array, or a sequence of them.
Step = Callable[[], Any]
FLOOR = "floor"  # a step that does the least work, and not the job
MOST_ERROR = 0.01  # for 16 bits
MOST_FP32_ERROR = 1e-4
# Some peers sum gradients in bf16 or drop small terms. They are timed, and their error is shown.
MOST_PEER_ERROR = 0.1


def most_error(dtype: torch.dtype) -> float:
    return MOST_ERROR if dtype.itemsize == 2 else MOST_FP32_ERROR


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def step_of(
    function: Callable[..., Any],
    trained: Sequence[Tensor],
    *others: Any,
    upstream: Any = None,
    **options: Any,
) -> Step:
    """The step returns the results, and then the gradients of the leading operands."""
    leaves = [each.detach().requires_grad_() for each in trained]

    def run() -> list[Tensor]:
        results = listed(function(*leaves, *others, **options))
        gradients = torch.autograd.grad(results, leaves, upstream) if leaves else ()
        return [*(each.detach() for each in results), *gradients]

    return run


def widened(operands: Sequence[Any], dtype: torch.dtype = torch.float32) -> list[Any]:
    def is_float(operand: Any) -> bool:
        return isinstance(operand, Tensor) and operand.is_floating_point()

    return [each.detach().to(dtype) if is_float(each) else each for each in operands]


def error_of(found: Any, reference: Any) -> float:
    """The largest relative error in norm, or for integers the share that differ. NaN stays NaN."""

    def error(own: Any, wanted: Any) -> float:
        own, wanted = torch.as_tensor(own).detach(), torch.as_tensor(wanted).detach()
        own = own.reshape(wanted.shape)
        if not wanted.is_floating_point():
            return (own != wanted).float().mean().item()
        wanted = wanted.to(torch.promote_types(wanted.dtype, torch.float32))
        return (torch.linalg.vector_norm(wanted - own) / torch.linalg.vector_norm(wanted)).item()

    pairs = zip(listed(found), listed(reference), strict=True)
    return torch.tensor([error(*pair) for pair in pairs]).max().item()


def checked(
    steps: Mapping[str, Step], reference: Any, most: float, compared: Callable[[Any], list[Any]]
) -> tuple[dict[str, float], dict[str, str]]:
    """The errors of the candidates that work, and why the other peers fail."""
    wanted = compared(reference)
    errors, failures = {"fusedops": error_of(compared(steps["fusedops"]()), wanted)}, {}
    assert errors["fusedops"] < most
    for name in (each for each in steps if each not in ("fusedops", FLOOR)):
        try:
            error = error_of(compared(steps[name]()), wanted)
        except Exception as failure:
            failures[name] = " ".join(f"{type(failure).__name__}: {failure}".split())[:200]
            continue
        if error < max(MOST_PEER_ERROR, 2 * most):
            errors[name] = error
        else:
            failures[name] = f"off by {error:.2g}"
    return errors, failures
