"""Forces and inspects kernel plans, for tests and tuning. The names are csrc/plan/plan.h's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from . import _C

_NAMES: dict[str, Sequence[str | None]] = {
    "strategy": _C.STRATEGIES,
    "access": _C.ACCESSES,
    "join": _C.JOINS,
    "instruction_set": _C.instruction_sets(),
}
_active: list[dict[str, int]] = [{}]


@contextmanager
def forced(**choices: int | str) -> Iterator[None]:
    """Nests, and holds for the whole process. The planner ignores what can't serve a call."""
    numbers = {
        key: _NAMES[key].index(value) if isinstance(value, str) else value
        for key, value in choices.items()
    }
    merged = {**_active[-1], **numbers, "records": True}
    _C.override(**merged)
    _active.append(merged)
    try:
        yield
    finally:
        _active.pop()
        _C.override(**_active[-1])


def has_stand_in() -> bool:
    """Whether another back end runs the calls on CPU arrays."""
    return "backend" in _active[-1]


def last() -> dict[str, int | str | None]:
    """The plan of the latest launch inside `forced`."""
    plan = _C.last_plan()
    return {key: _NAMES[key][value] if key in _NAMES else value for key, value in plan.items()}
