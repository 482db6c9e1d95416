"""A shortcut gives what the general route does, to the bit."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch
from shortcut_cases import CASES, Maker, assert_identical, watching_shortcuts, without_shortcuts
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedops
import fusedops.library
from fusedops import _C
from fusedops._torch.base.operator import Operator

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
HEADS = [
    "linear_cross_entropy: bias",
    "linear_cross_entropy: none",
    "linear_token_logprobs: entropy",
    "linear_token_logprobs: frozen",
    "linear_token_logprobs: only a bias",
]
ONE_OF_EACH = [
    "logsumexp: dims",
    "softmax: all trained",
    "log_softmax: scale",
    "merge_attention: listed",
    "cross_entropy: mask",
    "cross_entropy: probabilities, weight",
    "divergence: reverse",
    "token_logprobs: scales",
    "linear_cross_entropy: bias",
    "linear_token_logprobs: entropy",
]


def upstream_for(results):
    m = Maker(results[0].device)
    return [m.fixed(*each.shape, dtype=each.dtype) for each in results]


def gradients(results, leaves, **options):
    return list(torch.autograd.grad(results, leaves, upstream_for(results), **options))


def both_ways(case, m):
    results = case.call(case.draw(m))
    return results + gradients(results, m.leaves)


def twice(case, m):
    results = case.call(case.draw(m))
    return gradients(results, m.leaves, retain_graph=True) + gradients(results, m.leaves)


def from_one_result(case, m):
    results = case.call(case.draw(m))
    return [
        found
        for each in results
        for found in gradients([each], m.leaves, retain_graph=True, allow_unused=True)
    ]


def without_gradients(case, m):
    arguments = case.draw(m)
    with torch.no_grad():
        return case.call(arguments)


def with_a_graph(case, m):
    return gradients(case.call(case.draw(m)), m.leaves, create_graph=True)


def second_order(case, m):
    return gradients(with_a_graph(case, m), m.leaves, allow_unused=True)


def checkpointed(case, m):
    return gradients(checkpoint(case.call, case.draw(m), use_reentrant=False), m.leaves)


def autocast(case, m):
    arguments = case.draw(m)
    with torch.autocast(m.leaves[0].device.type, torch.bfloat16):
        results = case.call(arguments)
    return results + gradients(results, m.leaves)


def batched(case, m):
    results = case.call(case.draw(m))
    upstream = [torch.stack([each, -each]) for each in upstream_for(results)]
    return list(torch.autograd.grad(results, m.leaves, upstream, is_grads_batched=True))


def negated_upstream(case, m):
    results = case.call(case.draw(m))
    upstream = [torch._neg_view(each) for each in upstream_for(results)]
    return list(torch.autograd.grad(results, m.leaves, upstream))


def compare(use, name, device, dtype, atol=0):
    with watching_shortcuts() as taken:
        actual = use(CASES[name], Maker(device, dtype))
    assert taken and all(taken)
    with without_shortcuts():
        assert_identical(actual, use(CASES[name], Maker(device, dtype)), atol)


@pytest.mark.parametrize("name", CASES)
def test_every_option(real_device, name):
    for dtype in DTYPES:
        for use in both_ways, without_gradients, autocast:
            compare(use, name, real_device, dtype)
    for use in twice, from_one_result, with_a_graph, checkpointed:
        compare(use, name, real_device, torch.float32)


@pytest.mark.parametrize("name", HEADS)
def test_the_fused_head(head_device, name):
    for use in twice, from_one_result, checkpointed:
        compare(use, name, head_device, torch.bfloat16)
    compare(autocast, name, head_device, torch.float32)


@pytest.mark.parametrize("use", [second_order, batched, negated_upstream])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_what_backward_declines(real_device, name, use):
    # The engine adds up a second derivative's terms in the order that their nodes were made in.
    compare(use, name, real_device, torch.float64, 1e-15 if use is second_order else 0)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.has_quick_backward])
def test_no_operator_runs(real_device, name, monkeypatch):
    monkeypatch.delattr(Operator, "__call__")
    assert all(each is not None for each in twice(CASES[name], Maker(real_device)))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_mode_sees_backward(name):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.name())
            return operator(*args, **(kwargs or {}))

    def under_a_mode(case, m):
        results = case.call(case.draw(m))
        gradients(results, m.leaves, retain_graph=True)  # which takes any that forward formed
        with Recorder():
            found = gradients(results, m.leaves)
        assert any(each.startswith("fusedops::") for each in seen)
        seen.clear()
        return found

    seen = []
    compare(under_a_mode, name, "cpu", torch.float32)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_compiled_autograd(name):
    case, m = CASES[name], Maker("cpu")
    results = case.call(case.draw(m))
    upstream = upstream_for(results)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        torch.autograd.backward(results, upstream)
    expected = both_ways(case, Maker("cpu"))[len(results) :]
    torch.testing.assert_close([each.grad for each in m.leaves], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_what_was_saved_is_guarded(name):
    def outcomes(case, m):
        found = []
        for spoils_result in False, True:
            m.leaves.clear()
            results = case.call(case.draw(m))
            (results if spoils_result else m.leaves)[0].detach().mul_(1)
            found += [complaint(results, m.leaves), complaint(results, m.leaves)]
        return found

    def complaint(results, leaves):
        try:
            gradients(results, leaves)
        except RuntimeError as error:
            return str(error)[:40]

    actual = outcomes(CASES[name], Maker("cpu"))
    with without_shortcuts():
        assert actual == outcomes(CASES[name], Maker("cpu"))
    assert actual[-1] is not None


def test_a_softmax_lets_go_of_its_input():
    scores = torch.randn(3, 5, requires_grad=True) * 2
    alive, result = weakref.ref(scores), fusedops.softmax(scores, 1, scale=0.5)
    del scores
    assert alive() is None and result.requires_grad


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_no_reference_is_gained_or_lost(name):
    case, m = CASES[name], Maker("cpu")
    arguments = case.draw(m)
    watched = [*m.leaves, *arguments.values(), torch.float32]
    watched = [each for each in watched if not isinstance(each, (int, float))]

    def calls():
        for _ in range(50):
            gradients(case.call(arguments), m.leaves)
            with contextlib.suppress(TypeError):
                case.call(arguments | {[*arguments][-1]: "nothing"})
        gc.collect()  # which also empties the free lists
        sys._clear_type_cache()  # which keeps the names that PyTorch looks up
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()

    calls()
    (counts, blocks), (later_counts, later_blocks) = calls(), calls()
    assert later_counts == counts and later_blocks - blocks < 25


def test_a_node_is_filled_only_by_a_shortcut():
    with pytest.raises(RuntimeError, match="no results are waiting"):
        _C.fill_node(object())


def test_a_call_from_within_the_recording_of_another():
    def pack(tensor):
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
        ):
            inner.append(fusedops.logsumexp(x, 0))
        return tensor.detach()

    x, inner = torch.randn(3, 5, dtype=torch.float64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        outer = fusedops.softmax(x, 1)
    expected = gradients([x.softmax(1), x.logsumexp(0)], [x])
    torch.testing.assert_close(gradients([outer, *inner], [x]), expected, rtol=1e-12, atol=0)
