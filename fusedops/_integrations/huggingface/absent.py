"""An attribute that is None, but says why to code that is about to fail on it.

`output.logits is None` has to hold, and nothing can change the error that None gives. So this
looks at what the reader's next instructions do with the value.
"""

import dis
import inspect
from functools import lru_cache
from types import CodeType
from typing import Any

import torch


@lru_cache(maxsize=256)
def _error_ahead(code: CodeType, offset: int) -> type[Exception] | None:
    """What None would raise, as the result of the instruction at `offset`."""
    instructions = list(dis.get_instructions(code))
    at = len([each for each in instructions if each.offset <= offset])
    if instructions[at - 1].opname != "LOAD_ATTR":  # getattr, say, which may have a default
        return None
    above = 0  # values on the stack over this one
    for each in instructions[at:]:
        if each.opcode in dis.hasjrel or each.opname == "RETURN_VALUE":
            break
        if above == 0 and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return None if hasattr(None, each.argval) else AttributeError
        above += dis.stack_effect(each.opcode, each.arg)
        if above <= 0:
            is_subscript = each.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or each.argrepr == "[]"
            return TypeError if above == 0 and is_subscript else None
    return None


class Absent:
    """It has no __set__, so a value that is assigned later takes its place."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __get__(self, _instance: Any, _owner: Any = None) -> None:
        if torch.compiler.is_compiling():
            return
        here = inspect.currentframe()
        reader = here and here.f_back
        error = reader and _error_ahead(reader.f_code, reader.f_lasti)
        if error:
            raise error(self._why)
