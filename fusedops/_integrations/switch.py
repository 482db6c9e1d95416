"""The switch that routes PyTorch's own calls here."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fusedops._api.public import public

_lock = threading.RLock()
# A child gets the switch whole, and a lock that is free.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_open_calls = 0  # of enable()


@public
def enable() -> None:
    """Runs PyTorch's logsumexp, softmax, log_softmax and cross_entropy on fusedops' kernels.

    It holds for the whole process, until as many calls to `disable` have been made.

    >>> import torch, fusedops
    >>> fusedops.enable()
    >>> torch.tensor([0.0, -40.0]).logsumexp(0)
    tensor(4.2484e-18)
    >>> fusedops.disable()
    """
    global _open_calls
    from . import aten

    with _lock:
        aten.turn_on()
        _open_calls += 1


@public
def disable() -> None:
    """Undoes one `enable`. With none left to undo, it does nothing.

    >>> import torch, fusedops
    >>> fusedops.enable()
    >>> fusedops.disable()
    >>> torch.tensor([0.0, -40.0]).logsumexp(0)  # PyTorch's own again
    tensor(0.)
    """
    global _open_calls
    with _lock:
        if _open_calls == 1:
            from . import aten

            aten.turn_off()
        _open_calls = max(_open_calls - 1, 0)


@public
@contextmanager
def enabled() -> Iterator[None]:
    """`enable` for the length of a block, or of a decorated function.

    >>> import torch, fusedops
    >>> with fusedops.enabled():
    ...     torch.tensor([0.0, -40.0]).logsumexp(0)
    tensor(4.2484e-18)
    """
    enable()
    try:
        yield
    finally:
        disable()
