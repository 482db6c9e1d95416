"""A bad out= is named before anything is written, on the routes that copy too."""

import contextlib
import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fusedops

ROUTES = {
    "direct": contextlib.nullcontext,
    "dispatcher": lambda: FlopCounterMode(display=False),
    "composed": forward_ad.dual_level,
}
EACH = {"reduction": "none"}
# From x of (3, 3), t of (3,) and vectors of 3 to write to.
ONE = {
    "logsumexp": lambda x, t, a: fusedops.logsumexp(x, 1, out=a),
    "softmax": lambda x, t, a: fusedops.softmax(x[0], 0, out=a),
    "loss": lambda x, t, a: fusedops.cross_entropy(x, t, **EACH, out=a),
    "soft loss": lambda x, t, a: fusedops.cross_entropy(x, x, **EACH, out=a),
    "linear loss": lambda x, t, a: fusedops.linear_cross_entropy(x, x, t, **EACH, out=a),
}
TWO = {
    "logprobs": lambda x, t, *out: fusedops.token_logprobs(x, t, out=out),
    "linear logprobs": lambda x, t, *out: fusedops.linear_token_logprobs(x, x, t, out=out),
    "merge": lambda x, t, a, b: fusedops.merge_attention(x[..., None], x, out=(a[:, None], b)),
}


def inputs(device):
    return torch.rand(3, 3, device=device), torch.arange(3, device=device)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ONE)
def test_an_expanded_out(real_device, name, route):
    given, out = inputs(real_device), torch.zeros(1, device=real_device).expand(3)
    with ROUTES[route](), pytest.raises(RuntimeError, match=r"^out has elements that share"):
        ONE[name](*given, out)
    assert not out.any()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", TWO)
def test_a_bad_second_out_leaves_the_first(real_device, name, route):
    given, buffer = inputs(real_device), torch.zeros(8, device=real_device)
    with torch.inference_mode():
        frozen = torch.zeros(3, device=real_device)
    cases = [
        (buffer[7:].expand(3), r"out\[1\] has elements that share"),
        (buffer[2:5], r"out\[0\] overlaps out\[1\]"),
        (buffer[3:], r"out\[1\] has shape"),
        (frozen, r"out\[1\] is an inference tensor"),
    ]
    for second, message in cases:
        with ROUTES[route](), pytest.raises(RuntimeError, match=message):
            TWO[name](*given, buffer[:3], second)
        assert not buffer.any() and not frozen.any()
    empty = buffer.new_empty(0)
    with ROUTES[route](), pytest.raises(RuntimeError, match=r"out\[1\] has shape"):
        TWO[name](*given, empty, buffer)
    assert empty.shape == (0,)


def test_outs_are_refused_exactly_when_memory_is_shared():
    x, index = torch.rand(2, 3, 4), torch.zeros(2, 3, dtype=torch.int64)
    expected = fusedops.token_logprobs(x, index)[:2]
    strides = [(3, 1), (1, 2), (6, 2), (9, 3), (2, 3), (3, 2), (2, 1), (4, 2), (0, 1)]
    views = [((2, 3), each, offset) for each in strides for offset in (0, 1, 5, 20)]
    for pair in itertools.product(views, views):
        places = {
            at for view in pair for at in torch.arange(64).as_strided(*view).flatten().tolist()
        }
        buffer = torch.zeros(64)
        out = tuple(buffer.as_strided(*view) for view in pair)
        if len(places) < 12:
            with pytest.raises(RuntimeError, match=r"overlaps|has elements that share"):
                fusedops.token_logprobs(x, index, out=out)
            assert not buffer.any()
        else:
            fusedops.token_logprobs(x, index, out=out)
            assert all(map(torch.equal, out, expected))


def test_outs_with_no_memory():
    out = torch.empty(3, 2, device="meta").unbind(1)
    assert fusedops.token_logprobs(*inputs("meta"), out=out).lse is out[1]


def test_compiled_outs(real_device):
    torch.compiler.reset()
    given, buffer = inputs(real_device), torch.zeros(3, 2, device=real_device)
    compiled = torch.compile(TWO["logprobs"], backend="eager")
    for second, message in [(buffer[:1, 1].expand(3), "has elements that"), (None, "overlaps")]:
        first = buffer[:, 0]
        with pytest.raises(RuntimeError, match=message):
            compiled(*given, first, first if second is None else second)
        assert not buffer.any()
    torch.compiler.reset()
    torch.compile(TWO["logprobs"], fullgraph=True, backend="eager")(*given, *buffer.unbind(1))
    assert buffer.equal(torch.stack(fusedops.token_logprobs(*given)[:2], 1))
