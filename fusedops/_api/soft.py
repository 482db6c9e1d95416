"""The public divergences of a student from its teacher."""

from collections.abc import Sequence
from typing import Any, TypeVar

from fusedops import _C
from fusedops._spec import soft as spec
from fusedops._spec.frameworks import fx_tracer, is_eager
from fusedops._spec.linear import Model, workspace_limit
from fusedops._spec.tokens import returned

from . import fx
from .front_ends import front_end_of
from .public import public

Array = TypeVar("Array")


@public
def divergence(
    logits: Array,
    teacher_logits: Any,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Any = None,
    reduction: str = "mean",
    dtype: Any = None,
    out: Any = None,
) -> Array:
    """How far a student's softmax s is from its teacher's t, over the last dim.

    `beta=0` is KL(t || s), `beta=1` is KL(s || t), and those between are the Jensen-Shannon family.
    Both logits are divided by `temperature`. Only the tokens where `mask` is true count. The
    teacher gets no gradient, and the result is fp32 (fp64 for fp64) unless `dtype` says otherwise.

    >>> import torch, fusedops
    >>> fusedops.divergence(torch.zeros(1, 2), torch.tensor([[1.0, 3.0]]).log())
    tensor(0.1308)
    """
    loss: Array
    if out is None and is_eager():
        loss = _C.try_divergence(logits, teacher_logits, beta, temperature, mask, reduction, dtype)
        if loss is not None:
            return loss
    if tracer := fx_tracer(logits, teacher_logits, beta, temperature, mask, out):
        return fx.record(tracer, divergence, locals())  # type: ignore[no-any-return]
    soft = spec.for_divergence(beta, temperature, mask, reduction)._replace(target=teacher_logits)
    loss = front_end_of(logits).divergence(logits, soft, dtype, out).picked
    return loss


@public
def linear_divergence(
    input: Any,
    linear_weight: Any,
    teacher_input: Any,
    teacher_weight: Any,
    *,
    linear_bias: Any = None,
    teacher_bias: Any = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    scale: float | None = None,
    softcap: float | None = None,
    teacher_scale: float | None = None,
    teacher_softcap: float | None = None,
    mask: Any = None,
    reduction: str = "mean",
    dtype: Any = None,
    details: Sequence[str] = (),
    max_workspace_bytes: int | None = None,
    skip_masked: bool = False,
    out: Any = None,
) -> Any:
    """`divergence` of two heads' logits, of which it holds at most `max_workspace_bytes`.

    The hidden sizes may differ. Each model's scale and cap come before the temperature. With
    `details` of the student's softmax, the result is a pair of the loss and a dict of those.

    >>> import torch, fusedops
    >>> student = torch.zeros(1, 8), torch.randn(2, 8)
    >>> teacher = torch.ones(1, 1), torch.tensor([[1.0], [3.0]]).log()
    >>> fusedops.linear_divergence(*student, *teacher)
    tensor(0.1308)
    """
    student = Model(input, linear_weight, linear_bias)
    teacher = Model(teacher_input, teacher_weight, teacher_bias)
    scales, softcaps = (scale, teacher_scale), (softcap, teacher_softcap)
    if tracer := fx_tracer(*student, *teacher, *scales, *softcaps, beta, temperature, mask, out):
        return fx.record(tracer, linear_divergence, locals())
    soft = spec.for_divergence(beta, temperature, mask, reduction)
    soft = spec.with_head_options(soft, scales, softcaps, details, skip_masked)
    limit = workspace_limit(max_workspace_bytes)
    results = front_end_of(input).linear_divergence(student, teacher, limit, soft, dtype, out)
    return returned(results.picked, results, details)
