"""The public merge_attention."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from fusedops import _C
from fusedops._spec.frameworks import fx_tracer, is_eager
from fusedops._spec.merge import Parts

from . import fx
from .front_ends import front_end_of
from .public import public

Array = TypeVar("Array")


def _items(*values: Any) -> list[Any]:
    items: list[Any] = []
    for each in values:
        items += each if isinstance(each, (tuple, list)) else [each]
    return items


@public
def merge_attention(
    outputs: Array | Sequence[Array],
    lses: Array | Sequence[Array],
    *,
    dim: int = 0,
    base: float = math.e,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Combines attention over separate key ranges into attention over all of them.

    A part is an output (..., D) with its log-sum-exp (...), to the given `base`. Parts come stacked
    along `dim`, or as two lists. An LSE of -inf or +inf marks an empty part, whose output is never
    used. Returns (output, lse). `out` may be one of the parts, to accumulate in place.

    >>> import torch, fusedops
    >>> outputs = torch.tensor([[1.0, 0.0], [0.0, 1.0]])  # two parts
    >>> fusedops.merge_attention(outputs, torch.tensor([1.0, 3.0]).log())
    (tensor([0.2500, 0.7500]), tensor(1.3863))
    """
    result: Any = None
    if out is None and is_eager():
        result = _C.try_merge_attention(outputs, lses, dim, base)
    if result is None:
        if tracer := fx_tracer(*_items(outputs, lses, out), dim, base):
            return fx.record(tracer, merge_attention, locals())  # type: ignore[no-any-return]
        parts = Parts(outputs, lses, dim, base, out)
        first = outputs if parts.stacked else outputs[0]  # type: ignore[index]
        result = front_end_of(first).merge_attention(parts)
    return result  # type: ignore[no-any-return]
