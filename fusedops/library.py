"""Importing this registers the operators with PyTorch, as the first call on a tensor would.

A process that loads an exported program without having made such a call needs it.
"""

from . import _torch  # noqa: F401

__all__: list[str] = []
