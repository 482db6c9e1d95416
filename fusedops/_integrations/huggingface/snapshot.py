"""Runs a model and then undoes what the run did to it, with no copy of its weights.

A forward pass may change anything: BigBird swaps its attention for a short input, dynamic RoPE
replaces a buffer, and RWKV rescales weights in place.
"""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from fusedops._torch.base import private

# Buffers up to this size are saved beforehand, since batch norm, compiled code and custom kernels
# write without declaring it. Larger ones may be quantised weights.
_SMALL_BYTES = 2**20


def _written(operator: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[Any]:
    """The arguments that an operator declares it writes to."""
    for at, argument in enumerate(private.declared_arguments(operator)):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[at] if at < len(args) else keywords.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [value]


def _has_memory(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(value)
        and value.layout == torch.strided
        and not value.is_meta
    )


def _bytes_of(tensor: Tensor) -> Tensor:
    """All its storage, under a version counter of its own: a pending backward stays valid."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(a is b for a, b in zip(now, items, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container)


def _reseat(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    if data.numel() and not (tensor.device == data.device and tensor.is_set_to(data)):
        tensor.data = data
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad


def _rewrite(memory: Tensor, saved: Tensor) -> None:
    if not memory.cpu().equal(saved):
        memory.copy_(saved)


class _Snapshot(private.DispatchMode):  # type: ignore[misc]
    """Notes what a model refers to. As a mode, it copies a tensor to the host before a write."""

    supports_higher_order_operators = True

    def __init__(self, model: torch.nn.Module, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._unsaved: dict[int, Tensor] = {}  # by the id of the storage, which it keeps alive
        self.cards: set[int] = set()
        # Configurations and caches belong to the model. A logger or a data loader does not.
        kinds = {base for module in model.modules() for base in type(module).__mro__}
        self._packages = {_package(kind) for kind in kinds} - {"builtins", "torch", "typing", "abc"}
        seen: dict[int, Any] = {}
        waiting: list[Any] = [model]
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                waiting += self._note(value)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled parts, such as flex attention, would refuse to run

    def _note(self, value: Any) -> list[Any]:
        """Arranges for `value` to be restored, and returns what it refers to."""
        inside: list[Any] = []
        if isinstance(value, tuple):
            inside += value
        elif isinstance(value, dict | list | set | deque):
            inside += _items(value)
            self._undo.callback(_refill, value, inside.copy())
        elif isinstance(value, torch.Generator):
            self._undo.callback(value.set_state, value.get_state())
        elif _has_memory(value):
            inside.append(self._note_tensor(value))
        is_own = isinstance(value, torch.nn.Module | Tensor) or any(
            _package(kind) in self._packages for kind in type(value).__mro__
        )
        if is_own and hasattr(value, "__dict__"):
            inside.append(vars(value))
        return inside

    def _note_tensor(self, tensor: Tensor) -> Tensor | None:
        data, grad = tensor.data, tensor.grad if tensor.is_leaf else None
        self._undo.callback(_reseat, tensor, data, grad)
        storage = data.untyped_storage()
        self._unsaved[id(storage)] = data
        if storage.nbytes() <= _SMALL_BYTES and not isinstance(tensor, torch.nn.Parameter):
            self._save(data)
        if data.is_cuda:
            self.cards.add(data.device.index)
        return grad

    def _save(self, tensor: Tensor) -> None:
        if self._unsaved.pop(id(tensor.untyped_storage()), None) is not None:
            memory = _bytes_of(tensor)
            self._undo.callback(_rewrite, memory, memory.to("cpu", copy=True))

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        for tensor in filter(_has_memory, _written(operator, args, keywords)):
            self._save(tensor)
        return operator(*args, **keywords)


@contextmanager
def restored(model: torch.nn.Module) -> Iterator[None]:
    """On leaving, the model and the global random generators are as they were on entering."""
    with ExitStack() as undo:
        undo.callback(torch.clear_autocast_cache)  # it may hold casts of what is restored
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        snapshot = _Snapshot(model, undo)
        with torch.random.fork_rng(sorted(snapshot.cards), device_type="cuda"), snapshot:
            yield
