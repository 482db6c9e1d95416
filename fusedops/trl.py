"""TRL's trainers with their language-model head on fusedops."""

from ._integrations.status import Status
from ._integrations.trl.check import checked_trl
from ._integrations.trl.hooks import Hooks
from ._spec.linear import workspace_limit

__all__ = ["disable", "enable", "status"]

_hooks: Hooks | None = None


def enable(*, max_workspace_bytes: int | None = None) -> None:
    """Puts the head of every TRL trainer, built already or not, on fusedops' linear forms.

    The two heads are first compared on a tiny input. If the installed TRL differs, RuntimeError
    names the cause and TRL is left as it came. A call that can't be fused warns once.

    >>> import fusedops
    >>> fusedops.trl.enable()  # before trainer.train()
    >>> fusedops.trl.status().patched
    True
    >>> fusedops.trl.disable()
    """
    global _hooks
    limit = workspace_limit(max_workspace_bytes)
    disable()
    _hooks = Hooks(checked_trl(), limit)


def disable() -> None:
    """Undoes `enable`, if it was done.

    >>> import fusedops
    >>> fusedops.trl.disable()
    >>> fusedops.trl.status().patched
    False
    """
    global _hooks
    if _hooks is not None:
        _hooks.remove()
    _hooks = None


def status() -> Status:
    """Whether the head is on fusedops, and how the calls since the last `enable` have gone.

    >>> import fusedops
    >>> fusedops.trl.status()
    Status(patched=False, fused_calls=0, unfused_calls=0, reason=None)
    """
    return Status() if _hooks is None else _hooks.status()
