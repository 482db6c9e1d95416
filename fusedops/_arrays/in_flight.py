"""Keeps arrays alive until the CUDA work that was queued on them has ended.

An array's library may hand its memory to another stream as soon as the last reference goes. Even
CuPy does, to the stream that allocated it, and it does not tell which one that was.
"""

import functools
import threading
import time
from collections import deque
from typing import NamedTuple

from fusedops import _C

Span = tuple[int, int]  # an address, and a number of bytes

_SWEEP_SECONDS = 0.002
# A loop that runs far ahead of the device would otherwise fill it with arrays that were dropped.
_SHARE_OF_DEVICE = 8


class _Call(NamedTuple):
    event: object
    spans: set[Span]
    owners: object


@functools.cache
def _most_bytes(device: int) -> int:
    return _C.memory_bytes(device) // _SHARE_OF_DEVICE


class _Queue:
    """One stream's calls, oldest first. An array that several of them hold counts once."""

    def __init__(self) -> None:
        self.calls: deque[_Call] = deque()
        self.bytes = 0
        self._holders: dict[Span, int] = {}

    def add(self, call: _Call) -> None:
        self.calls.append(call)
        for span in call.spans:
            holders = self._holders[span] = self._holders.get(span, 0) + 1
            if holders == 1:
                _, size = span
                self.bytes += size

    def take_ended(self) -> list[_Call]:
        ended = []
        while self.calls and _C.event_has_ended(self.calls[0].event):
            ended.append(self.calls.popleft())
            for span in ended[-1].spans:
                self._holders[span] -= 1
                if not self._holders[span]:
                    del self._holders[span]
                    _, size = span
                    self.bytes -= size
        return ended


_queues: dict[tuple[int, int], _Queue] = {}
# Ended calls are dropped outside it, since that runs other libraries' destructors.
_lock = threading.RLock()
_has_calls = threading.Event()
_sweeper: threading.Thread | None = None


def _take_all_ended() -> list[_Call]:
    with _lock:
        ended = []
        for place, queue in list(_queues.items()):
            ended += queue.take_ended()
            if not queue.calls:
                del _queues[place]
        if not _queues:
            _has_calls.clear()
        return ended


def _sweep(device: int) -> None:
    _C.ignore_captures(device)  # a destructor may call cudaFree
    while _has_calls.wait():
        time.sleep(_SWEEP_SECONDS)
        _take_all_ended()


def _wake_sweeper(device: int) -> None:
    global _sweeper
    if _sweeper is None:
        _sweeper = threading.Thread(target=_sweep, args=(device,), name="fusedops", daemon=True)
        _sweeper.start()
    _has_calls.set()


def _make_room(queue: _Queue, call: _Call, device: int) -> None:
    """Waits for earlier calls only, so the device always has `call` left to run."""
    most = _most_bytes(device) + sum(size for _, size in call.spans)
    while True:
        with _lock:
            ended = queue.take_ended()
            is_full = queue.bytes > most and queue.calls[0] is not call
            oldest = queue.calls[0].event if is_full else None
        ended.clear()
        if oldest is None:
            return
        _C.wait_for_event(oldest)


def hold(device: int, stream: int, spans: set[Span], owners: object) -> None:
    """Keeps `owners`, whose memory is `spans`, until what is now on the stream has ended."""
    event = _C.record_event(device, stream)
    if event is None:  # a graph is being captured, and its maker keeps what it will run on
        return
    call = _Call(event, spans, owners)
    with _lock:
        queue = _queues.get((device, stream)) or _queues.setdefault((device, stream), _Queue())
        queue.add(call)
        if not _has_calls.is_set():
            _wake_sweeper(device)
    _make_room(queue, call, device)
