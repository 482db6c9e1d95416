"""Chooses who takes a call. Both have the same functions."""

from typing import Any

from fusedops import _arrays
from fusedops._spec.frameworks import is_tensor


def front_end_of(first: object) -> Any:
    if not is_tensor(first):
        return _arrays
    # Each call pays for this statement, and its other spellings are several times slower. A
    # global that kept the module would make torch.compile compile a first call twice.
    import fusedops._torch as tensors

    return tensors
