"""C's loop over chunks: how it is stopped, and the copies and sums that it makes itself."""

import gc
import itertools
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from inputs import random, relaid
from linear_oracle import check_linear_loss, check_linear_stats, head, room_for
from meters import counting_products
from oracle import DTYPES
from shortcut_cases import without_shortcuts
from token_oracle import targets

import fusedops
from fusedops import _C
from fusedops._arrays.dlpack import Call
from fusedops._torch.ops.linear import loop

MANY = 100_000  # tokens, each a chunk


@contextmanager
def leaking_nothing(owner, allocator, operands):
    """What the allocator gave is free afterwards, with no help from the cycle collector."""
    real, given = getattr(owner, allocator), []

    def noted(*args):
        memory = real(*args)
        given.append(weakref.ref(memory))
        return memory

    references = list(map(sys.getrefcount, operands))
    gc.disable()
    try:
        with mock.patch.object(owner, allocator, noted):
            yield
        assert given and all(each() is None for each in given)
        assert list(map(sys.getrefcount, operands)) == references
    finally:
        gc.enable()


def assert_ctrl_c_stops(call):
    def press():
        while not products and not has_ended.is_set():
            time.sleep(0.001)
        if products:
            os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    has_ended, finger = threading.Event(), threading.Thread(target=press)
    with counting_products() as products:
        finger.start()
        try:
            with pytest.raises(KeyboardInterrupt):
                call()
        finally:
            has_ended.set()
            finger.join()
            signal.signal(signal.SIGINT, before)
    assert 0 < len(products) < MANY // 2


def test_ctrl_c_stops_tensors(device, request):
    """With CUDA's kernels the loop runs no Python, which would else notice the signal."""
    if "qemu" in request.node.callspec.id:
        pytest.skip("its jobs run in ctypes callbacks, which swallow the exception")
    input, weight, bias = head((1,), 4, 5, device=device)
    target = targets((1,), 5, device)
    many = input.expand(MANY, 4), weight, target.expand(MANY)
    references = list(map(sys.getrefcount, many))
    assert_ctrl_c_stops(lambda: fusedops.linear_cross_entropy(*many, max_workspace_bytes=300))
    assert list(map(sys.getrefcount, many)) == references
    with without_shortcuts(), leaking_nothing(loop, "workspace", many):
        assert_ctrl_c_stops(lambda: fusedops.linear_cross_entropy(*many, max_workspace_bytes=300))
    check_linear_loss(input, weight, bias, target)


def test_ctrl_c_stops_arrays(xp):
    many = xp.zeros((MANY, 4)), xp.ones((5, 4)), xp.zeros(MANY, "int64")
    out = xp.full((), 7.0)
    # On CUDA, the operands stay held until their kernels have run.
    with leaking_nothing(Call, "empty", many if xp is np else ()):
        assert_ctrl_c_stops(
            lambda: fusedops.linear_cross_entropy(*many, out=out, max_workspace_bytes=300)
        )
    assert out == 7
    assert float(fusedops.linear_cross_entropy(*many)) == pytest.approx(np.log(5), rel=1e-12)


@pytest.mark.parametrize("kind", ["tensors", "numpy"])
def test_a_callbacks_exception_passes_through(kind):
    operands = [*head((6,), 4, 5)[:2], targets((6,), 5)]
    owner, name = torch.Tensor, "addmm_"
    if kind == "numpy":
        operands, owner, name = [each.detach().numpy() for each in operands], np, "matmul"
    failure = ArithmeticError("the second product")
    with (
        mock.patch.object(owner, name, side_effect=[None, failure]) as product,
        pytest.raises(ArithmeticError) as caught,
    ):
        fusedops.linear_cross_entropy(*operands, max_workspace_bytes=600)
    assert caught.value is failure and failure.__context__ is None
    assert product.call_count == 2


@pytest.mark.sanitize
@pytest.mark.parametrize(("source", "result"), list(itertools.product(DTYPES, repeat=2)), ids=str)
def test_a_gradient_is_rescaled_with_one_rounding(device, source, result):
    """With a tail after the last whole pack, in more than one run, and at an odd address."""
    working = torch.float64 if torch.float64 in (source, result) else torch.float32
    factor = torch.tensor(0.37, device=device)
    for count, offset in [(17_003, 0), (21, 1), (0, 0)]:
        gradient = random((count + offset,), source, device, grad=False)[offset:]
        exact = (gradient.to(working) * factor.to(working)).double()
        got = loop.rescaled(gradient, factor, result)
        assert got.dtype == result and (got is gradient) == (source == result)
        spacing = torch.finfo(result).eps * exact.abs().clamp(min=torch.finfo(result).tiny)
        assert ((got.double() - exact).abs() <= spacing / 2).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_tokens_in_dims_that_do_not_coalesce(device, skip_ignored):
    tokens, order = (2, 3, 4), [2, 0, 1]
    input, weight, bias = head(tokens, 8, 37, device=device)
    input = relaid(input, order=[1, 0, 2, 3], pads=[0, 0, 1, 0])
    target = relaid(targets(tokens, 37, device, ignored=0.3).int(), order=order)
    options = {"max_workspace_bytes": room_for(14, weight), "skip_ignored": skip_ignored}

    def strided_like(result):
        return relaid(torch.randn_like(result), order=order) if result.ndim else result.detach()

    for reduction in ("mean", "none"):
        check_linear_loss(
            input, weight, bias, target, reduction=reduction, upstream_like=strided_like, **options
        )
    index = relaid(targets((*tokens, 2), 37, device), order=[3, *order])
    scale = relaid(random(tokens, device=device), order=order)
    check_linear_stats(input, weight, bias, index, scale=scale, entropy=True)


@pytest.mark.sanitize
def test_a_transposed_weight_is_cast_in_its_own_order(device):
    input, weight, bias = head((9,), 16, 70, device=device)
    weight, target = relaid(weight, order=[1, 0]), targets((9,), 70, device)
    with torch.autocast(device, torch.bfloat16):
        check_linear_loss(input, weight, bias, target, product_dtype=torch.bfloat16)


@pytest.mark.sanitize
def test_a_tall_chunks_columns_are_summed(device):
    input, weight, bias = head((1100,), 2, 11, device=device)
    target = targets((1100,), 11, device)
    check_linear_loss(input.detach(), weight.detach(), bias, target, reduction="sum")


def test_a_workspace_of_another_size_is_refused():
    input, weight, _ = head((3,), 4, 5)
    real = _C.linear_workspace
    with (
        without_shortcuts(),
        mock.patch.object(
            _C, "linear_workspace", lambda *args: (real(*args)[0] - 256, 0, False, 0)
        ),
        pytest.raises(RuntimeError, match="the workspace that it asked for"),
    ):
        fusedops.linear_cross_entropy(input, weight, targets((3,), 5))
