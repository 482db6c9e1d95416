"""What an integration with a trainer says about itself."""

from typing import NamedTuple


class Status(NamedTuple):
    """Whether fusedops is in place, and how the calls since then have gone."""

    patched: bool = False
    fused_calls: int = 0
    unfused_calls: int = 0
    reason: str | None = None  # why the last unfused call was so
