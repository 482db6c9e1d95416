"""enable(), disable() and enabled()."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from inputs import random
from torch import logsumexp as imported_earlier
from torch.nn import functional

import fusedops
from fusedops import _C

INF = torch.inf


def last_class(x):
    return torch.full((len(x),), x.shape[1] - 1, device=x.device)


CALLS = {
    "logsumexp": [
        lambda x: torch.logsumexp(x, 1),
        lambda x: x.logsumexp(dim=[-1]),
        lambda x: imported_earlier(x, 1),
        lambda x: torch.special.logsumexp(x, 1),
    ],
    "softmax": [
        lambda x: torch.softmax(x, 1),
        lambda x: x.softmax(-1),
        lambda x: functional.softmax(x, dim=1, dtype=x.dtype),
        torch.nn.Softmax(1),
    ],
    "log_softmax": [
        lambda x: torch.log_softmax(x, 1),
        lambda x: x.log_softmax(1),
        torch.nn.LogSoftmax(1),
    ],
    "cross_entropy": [
        lambda x: functional.cross_entropy(x, last_class(x)),
        lambda x: torch.nn.CrossEntropyLoss()(x, last_class(x)),
    ],
}


def is_enabled():
    result = torch.softmax(torch.ones(2, requires_grad=True), 0)
    return type(result.grad_fn).__name__.startswith("Fused")


@pytest.fixture(autouse=True)
def ends_disabled():
    yield
    assert not is_enabled()


@pytest.mark.parametrize("name", CALLS)
def test_each_spelling_runs_our_kernels(real_device, name):
    x = random((5, 3001), device=real_device)
    expected = getattr(fusedops, name)(x, last_class(x) if name == "cross_entropy" else 1)
    upstream = torch.randn_like(expected)
    (wanted,) = torch.autograd.grad(expected, x, upstream)
    with fusedops.enabled():
        for call in CALLS[name]:
            result = call(x)
            assert type(result.grad_fn).__name__.startswith("Fused")
            assert result.equal(expected) and torch.autograd.grad(result, x, upstream)[0].equal(
                wanted
            )
            with torch.inference_mode():
                assert call(x.detach().clone()).equal(expected)


def test_it_corrects_pytorch_in_every_mode(real_device):
    x = torch.tensor([[1e8, 1e8], [-INF, -INF]], device=real_device, requires_grad=True)
    with fusedops.enabled():
        assert torch.autograd.grad(x.logsumexp(1).sum(), x)[0].tolist() == [[0.5, 0.5], [0, 0]]
        with torch.inference_mode():
            assert torch.zeros(65_536, dtype=torch.float16, device=real_device).logsumexp(0) < 11.1


def test_options_and_autocast_are_pytorchs(real_device):
    x, weight = random((4, 6), device=real_device), torch.rand(6, device=real_device)
    target, half = torch.tensor([0, 5, 2, 2], device=real_device), x.detach().bfloat16()

    def calls():
        results = [x.logsumexp((0, 1), True), half.softmax(0, torch.float32)]
        for reduction in ("none", "mean", "sum"):
            results += [
                functional.cross_entropy(
                    x, target, weight, ignore_index=2, reduction=reduction, label_smoothing=0.2
                )
            ]
        with torch.autocast(real_device, torch.bfloat16):
            cast = [half.logsumexp(1), half.softmax(1), functional.cross_entropy(half, target)]
        return results, [each.dtype for each in cast]

    expected, dtypes = calls()
    with fusedops.enabled():
        results, our_dtypes = calls()
    torch.testing.assert_close(results, expected, rtol=2e-6, atol=0)
    assert our_dtypes == dtypes


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
def test_what_has_no_kernel_stays_pytorchs(real_device):
    x = random((3, 4), torch.float64, real_device, grad=False)
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)

    def calls():
        return [
            x.long().logsumexp(1),
            x.cdouble().logsumexp(1),
            torch.logsumexp(x, (), True),
            torch.softmax(x, 1, out=torch.empty_like(x)),
            x.to("meta").softmax(1).shape,
            nested.softmax(-1).values(),
            torch.sparse.softmax(x.to_sparse(), 1).to_dense(),
            functional.cross_entropy(x, x.softmax(1)),
            torch.func.vmap(
                torch.func.grad(lambda v: v.log_softmax(0).logsumexp(0) + v.softmax(0)[0])
            )(x),
            torch.func.hessian(lambda v: functional.cross_entropy(v, last_class(v)))(x),
        ]

    expected = calls()
    with fusedops.enabled():
        torch.testing.assert_close(calls(), expected, rtol=1e-12, atol=1e-15)
        assert torch.autograd.gradgradcheck(lambda v: v.softmax(0).logsumexp(1), x.requires_grad_())
        with pytest.raises(IndexError):
            x.softmax(2)


def table_of_add():
    return torch._C._dispatch_dump_table("aten::add.Tensor")


def test_it_nests_and_undoes_cleanly():
    before = table_of_add()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fusedops.disable()
        fusedops.enable()
    with pytest.raises(KeyError), fusedops.enabled():
        raise KeyError
    with ThreadPoolExecutor(1) as pool:
        assert is_enabled() and pool.submit(is_enabled).result()
    # Nothing stands between other operators and their kernels.
    assert table_of_add() == before and _C.is_direct(torch.ones(1))
    x = random((3,))
    result = x.logsumexp(0)
    fusedops.disable()
    assert not is_enabled()
    torch.testing.assert_close(torch.autograd.grad(result, x)[0], x.softmax(0), rtol=1e-6, atol=0)


def printed_by(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, timeout=240)


def test_other_threads_get_their_results_and_pytorch_its_entries(real_device):
    assert printed_by(Path(__file__).with_name("switch_stress.py"), real_device, "20") == "ok\n"


def test_off_beside_another_thread_is_pytorch(real_device):
    x = random((5, 301), device=real_device)
    calls = [call for spellings in CALLS.values() for call in spellings]
    expected = [call(x) for call in calls]
    with ThreadPoolExecutor(1) as pool:
        with fusedops.enabled():
            assert pool.submit(is_enabled).result()
        for call, wanted in zip(calls, expected, strict=True):
            result = call(x)
            assert result.equal(wanted) and type(result.grad_fn) is type(wanted.grad_fn)


def test_fork_beside_a_thread_that_switches():
    program = """
import os, signal, threading, torch, fusedops
x = torch.zeros(2)
def switch():
    with fusedops.enabled():
        return torch.softmax(x, 0).tolist()
def forever():
    while True:
        with fusedops._integrations.switch._lock:
            sum(range(100_000))
        switch()
switch()
threading.Thread(target=forever, daemon=True).start()
for _ in range(5):
    if not os.fork():
        signal.alarm(30)
        os._exit(switch() != [0.5, 0.5])
    assert os.wait()[1] == 0
print("ok", flush=True)
os._exit(0)
"""
    assert printed_by("-W", "ignore::DeprecationWarning", "-c", program) == "ok\n"


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compile_and_export_still_work(real_device, backend):
    class Model(torch.nn.Module):
        def forward(self, x):
            mixed = x.softmax(1) * x.log_softmax(0) + x.logsumexp(1, True)
            return functional.cross_entropy(mixed, last_class(x), label_smoothing=0.1)

    def both_passes(model, x):
        loss = model(x)
        return loss, *torch.autograd.grad(loss, x)

    torch.compiler.reset()
    inputs = [random(shape, torch.float64, real_device) for shape in [(3, 7), (5, 9)]]
    expected = [both_passes(Model(), x) for x in inputs]
    with fusedops.enabled():
        compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend=backend)
        torch.testing.assert_close(
            [both_passes(compiled, x) for x in inputs], expected, rtol=1e-9, atol=0
        )
        program = torch.export.export(Model(), (inputs[0].detach(),)).run_decompositions()
    assert "fusedops" not in str(program.graph)
    torch.testing.assert_close(program.module()(inputs[0]), expected[0][0], rtol=1e-9, atol=0)
    torch.testing.assert_close(both_passes(compiled, inputs[1]), expected[1], rtol=1e-9, atol=0)
