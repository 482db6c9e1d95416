"""The switch that routes PyTorch's own calls here."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_lock = threading.Lock()
# How to undo each enable() that is still open.
_undo: list[Callable[[], None]] = []


def enable() -> None:
    """Runs PyTorch's logsumexp, softmax, log_softmax and cross_entropy on fusedops' kernels.

    It holds for the whole process, until as many calls to `disable` have been made.
    """
    from ._torch import aten

    with _lock:
        _undo.append((lambda: None) if _undo else aten.override())


def disable() -> None:
    """Undoes one `enable`. With none left to undo, it does nothing."""
    with _lock:
        if _undo:
            _undo.pop()()


@contextmanager
def enabled() -> Iterator[None]:
    """`enable` for the length of a block, or of a decorated function."""
    enable()
    try:
        yield
    finally:
        disable()
