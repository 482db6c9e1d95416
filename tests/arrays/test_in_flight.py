"""Arrays outlive the CUDA work on them, and not by much."""

import importlib.util
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from other_arrays import NAMES, Foreign, assert_near, case_of

import fusedops

LONG = 2 * 10**9  # cycles: about a second


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


class Owner:
    pass


@pytest.fixture
def device():
    """A copy of the module on a device of 800 bytes, whose events the test ends."""
    spec = importlib.util.find_spec("fusedops._arrays.in_flight")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    events, waits = [], []

    def record_event(device, stream):
        events.append(None if stream == "capturing" else threading.Event())
        return events[-1]

    def wait_for_event(event):
        waits.append(events.index(event))
        event.set()

    def hold(stream, *spans):
        owner = Owner()
        module.hold(0, stream, set(spans), [owner])
        return weakref.ref(owner)

    module._C = SimpleNamespace(
        record_event=record_event,
        event_has_ended=threading.Event.is_set,
        wait_for_event=wait_for_event,
        ignore_captures=lambda device: None,
        memory_bytes=lambda device: 800,
    )
    yield SimpleNamespace(hold=hold, events=events, waits=waits)
    for event in filter(None, events):
        event.set()
    assert soon(lambda: not module._queues and not module._has_calls.is_set())


def test_each_call_is_let_go_when_it_ends_with_no_further_call(device):
    owners = [device.hold(stream, (0, 1)) for stream in (1, 1, 2)]
    for ended in (2, 0, 1):
        time.sleep(0.01)
        assert owners[ended]() is not None
        device.events[ended].set()
        assert soon(lambda ended=ended: owners[ended]() is None)
    again = device.hold(1, (0, 1))
    device.events[-1].set()
    assert soon(lambda: again() is None) and not device.waits


def test_nothing_is_held_in_a_capture(device):
    assert device.hold("capturing", (0, 1))() is None


def test_only_a_pile_of_distinct_arrays_is_waited_for(device):
    for _ in range(50):
        device.hold(1, (0, 500))
    assert not device.waits
    owners = [device.hold(2, (address, 40)) for address in range(10)]
    assert device.waits == list(range(50, 57))
    assert soon(lambda: [each() is not None for each in owners] == [False] * 7 + [True] * 3)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def delay(stream, cycles):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(cycles)


def temporaries(kind, arrays):
    """Copies, made on the default stream, which takes their memory back when they go."""
    if kind == "cupy":
        return {key: each.copy() for key, each in arrays.items()}
    if kind == "converted":
        return {
            key: each.astype("int16") if each.dtype.kind == "i" else each.copy()
            for key, each in arrays.items()
        }
    tensors = {key: torch.from_dlpack(each).clone() for key, each in arrays.items()}
    if kind == "foreign":
        return {key: Foreign(each) for key, each in tensors.items()}
    first = next(iter(arrays))
    return {**tensors, first: arrays[first]}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if name != "log_softmax"])
@pytest.mark.parametrize("kind", ["cupy", "converted", "tensor", "foreign"])
def test_operands_outlive_a_kernel_on_a_side_stream(cupy, name, kind):
    case, stream = case_of(name, cupy), cupy.cuda.Stream(non_blocking=True)
    outs = case.run()
    for cycles in (1, LONG):  # the first round loads every kernel, and fills the pools
        arrays = temporaries(kind, case.arrays)
        torch.cuda.synchronize()
        delay(stream, cycles)
        with stream:
            case.run(outs, **arrays)
        del arrays
        sizes = [each.nbytes for each in case.arrays.values()] * 4
        others = [cupy.full(size, 0x42, "uint8") for size in sizes]
        others += [torch.full((size,), 0x42, dtype=torch.uint8, device="cuda") for size in sizes]
        has_waited = stream.done
        torch.cuda.synchronize()
        del others
    assert not has_waited
    for out, expected in zip(outs, case.expected, strict=True):
        assert_near(out, expected, 2e-6)


@pytest.mark.gpu
def test_a_dropped_out_is_held_until_it_is_written_and_no_longer(cupy):
    x, stream = cupy.zeros((4, 8), "float32"), cupy.cuda.Stream(non_blocking=True)
    for cycles in (1, LONG):
        out = Foreign(torch.zeros(4, device="cuda"))
        reference = weakref.ref(out)
        torch.cuda.synchronize()
        delay(stream, cycles)
        with stream:
            fusedops.logsumexp(x, 1, out=out)
        del out
    time.sleep(0.05)
    assert reference() is not None and not stream.done
    stream.synchronize()
    assert soon(lambda: reference() is None)


@pytest.mark.gpu
def test_a_capture_survives_arrays_in_flight(cupy):
    x, out = cupy.zeros((4, 8), "float32"), cupy.zeros(4, "float32")
    busy, capturing = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    fusedops.logsumexp(x, 1)
    spare = cupy.zeros(4, "float32")
    torch.cuda.synchronize()
    delay(busy, LONG // 4)
    with busy:
        held = weakref.ref(fusedops.logsumexp(x, 1, out=Foreign(spare)))
    with capturing:
        capturing.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        fusedops.logsumexp(x, 1, out=out)
        was_let_go = soon(lambda: held() is None)
        graph = capturing.end_capture()
        graph.launch(capturing)
    torch.cuda.synchronize()
    assert was_let_go
    assert_near(out, torch.zeros(4, 8, dtype=torch.float64).logsumexp(1), 2e-6)
