"""fusedops.special in a library's own operators, for the dtypes and derivatives with no kernel.

`xp` is NumPy, CuPy or PyTorch. The arrays have 32 bits or more.
"""

import math
from collections.abc import Sequence
from typing import Any


def is_complex(array: Any) -> bool:
    return "complex" in str(array.dtype)


def largest_gap(top: Any) -> int:
    """How far above a slice's maximum an entry of no weight may lie, and its term not overflow."""
    return 80 if top.dtype.itemsize == 4 else 700


def _constant(array: Any) -> Any:
    return array.detach() if hasattr(array, "detach") else array


def _finite_top(xp: Any, reals: Any, axes: tuple[int, ...]) -> Any:
    """0 where it is not finite, which leaves special values to exp and log."""
    top = (xp.sum if 0 in reals.shape else xp.amax)(reals, axes, keepdims=True)
    return xp.where(xp.isfinite(top), top, 0)


class WeightedSum:
    """sum(b * exp(a - top)), with the axes kept. As in the kernels, it is a lead and a rest."""

    def __init__(self, xp: Any, a: Any, b: Any, axes: Sequence[int]) -> None:
        self._xp, axes = xp, tuple(axes)
        reals = _constant(a).real
        counted = reals if b is None else xp.where(b == 0, -math.inf, reals)
        self._top = _finite_top(xp, counted, axes)
        gaps = a - self._top
        if b is not None:
            gaps = xp.where((b != 0) | (reals < self._top + largest_gap(reals)), gaps, -math.inf)
        self.exponentials = xp.exp(gaps)
        terms = self.exponentials if b is None else self.exponentials * b
        leads = counted == self._top
        self._lead = xp.sum(xp.where(leads, terms, 0), axes, keepdims=True)
        self._rest = xp.sum(xp.where(leads, 0, terms), axes, keepdims=True)
        # Not by +, which in PyTorch makes NaN of a complex infinity.
        total = xp.sum(xp.stack([self._lead, self._rest]), 0)
        self.is_zero = total == 0
        self.total = xp.where(self.is_zero, 1, total)  # to divide by

    def log_of_magnitude(self) -> Any:
        xp = self._xp
        is_led = (2 * abs(self._rest) < abs(self._lead)) & xp.isfinite(self._lead)
        ratio = xp.where(is_led, self._rest, 0) / xp.where(is_led, self._lead, 1)
        excess = 2 * ratio.real + (ratio * ratio.conj()).real  # of |1 + ratio|^2 over 1
        log = xp.log(abs(xp.where(is_led, self._lead, self.total))) + xp.log1p(excess) / 2
        return xp.where(self.is_zero, -math.inf, self._top + log)

    def sign(self) -> Any:
        xp, total = self._xp, self.total
        if is_complex(total):
            sign = xp.where(xp.isfinite(total), total / abs(total), xp.exp(1j * xp.angle(total)))
        else:
            sign = _constant(xp.where(xp.isnan(total), total, xp.sign(total)))
        return xp.where(self.is_zero, 0, sign)

    def log(self) -> Any:
        xp, total, log = self._xp, self.total, self.log_of_magnitude()
        if not is_complex(total):
            return log + xp.where(total < 0, math.nan, 0)
        phase = xp.angle(total)
        phase = xp.where(phase == -math.pi, phase + 2 * math.pi, phase)
        return xp.where(xp.isfinite(total), log + 1j * phase, xp.log(total))


def logsumexp(
    xp: Any, a: Any, b: Any, axes: Sequence[int], keepdims: bool, with_signs: bool
) -> tuple[Any, Any]:
    def shaped(result: Any) -> Any:
        return result if keepdims else result.squeeze(tuple(axes))

    total = WeightedSum(xp, a, b, axes)
    if with_signs:
        return shaped(total.log_of_magnitude()), shaped(total.sign())
    return shaped(total.log()), None


def softmax(xp: Any, x: Any, axis: int, log: bool) -> Any:
    reals = _constant(x).real
    top = _finite_top(xp, reals, (axis,))
    if is_complex(x):  # the leading entry's phase chooses the branch of the log
        phases = xp.where(reals == top, _constant(x).imag, -math.inf)
        top = top + 1j * _finite_top(xp, phases, (axis,))
    gaps = x - top
    lse = WeightedSum(xp, gaps, None, (axis,)).log()
    if log:
        return gaps - lse
    return xp.where(xp.isfinite(lse), xp.exp(gaps - lse), math.nan)
