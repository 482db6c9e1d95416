"""What calls on NumPy arrays and bare DLPack producers hold, and what they may write to."""

import gc
import re
import tracemalloc
import weakref

import numpy as np
import pytest
from other_arrays import NAMES, Foreign, assert_near, case_of, exactly
from token_oracle import loss_of, stats_of

import fusedops

pytest.importorskip("ml_dtypes")
every_operator = pytest.mark.parametrize("name", NAMES)
MIB = 1 << 20


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def fails(case, outs=None, **changes):
    try:  # not pytest.raises, whose record of the error is a cycle itself
        case.run(outs, **changes)
    except (TypeError, RuntimeError, BufferError):
        return True
    return False


@every_operator
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_call_leaves_a_cycle(no_collector, name, dtype):
    def use():
        case = case_of(name, np, dtype)
        outs = case.run()
        case.run(outs)
        assert fails(case, [*outs[:-1], np.zeros(99)])
        assert fails(case, [*outs[:-1], np.broadcast_to(outs[-1], outs[-1].shape)])
        assert fails(case, [*outs[:-1], np.zeros(outs[-1].shape, ">f4")])
        assert fails(case, dtype="banana")
        assert all(fails(case, **{key: "text"}) for key in case.arrays)
        return [weakref.ref(each) for each in (*case.arrays.values(), *outs)]

    use()  # imports what it needs
    gc.freeze()  # so that the collection below sees only what is new
    try:
        assert all(reference() is None for reference in use())
        assert gc.collect() == 0
    finally:
        gc.unfreeze()


def test_fresh_arrays_do_not_pile_up(no_collector):
    def loop():
        for _ in range(60):
            fusedops.softmax(np.ones((256, 1024), "float32"), 1)

    fusedops.softmax(np.ones(1), 0)
    assert peak_of(loop)[1] < 2.1 * MIB


class Unassignable(Foreign):
    """As TensorFlow's tensors: it takes `max_version`, but its capsule has no version."""

    def __dlpack__(self, stream=None, max_version=None):
        return super().__dlpack__(stream)


class Assignable(Unassignable):
    def __setitem__(self, key, value):
        self.array[key] = value


def read_only(array):
    return np.broadcast_to(array, array.shape)


def expanded(array):
    return np.lib.stride_tricks.as_strided(array, strides=[0] * array.ndim)


@every_operator
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (read_only, "is read-only"),
        (expanded, "has elements that share memory"),
        (Unassignable, "is of type Unassignable, which is immutable or can't say"),
    ],
)
def test_a_bad_out_is_named_and_none_is_written(name, spoil, fault):
    case = case_of(name, np)
    options = {"reduction": "none"} if name == "cross_entropy" else {}
    outs = [np.full_like(each, 7) for each in case.run(**options)]
    for i, out in enumerate(outs):
        named = re.escape(f"out[{i}]" if len(outs) > 1 else "out")
        with pytest.raises(RuntimeError, match=f"^{named} {fault}.*: expected .*$"):
            case.run([*outs[:i], spoil(out), *outs[i + 1 :]], **options)
        assert all((each == 7).all() for each in outs)


@every_operator
@pytest.mark.parametrize("producer", [Foreign, Assignable])
def test_mutable_producers_with_no_version_are_written(name, producer):
    case = case_of(name, np)
    outs = case.run([producer(np.zeros(each.shape, "float32")) for each in case.expected])
    for out, expected in zip(outs, case.expected, strict=True):
        assert_near(out.array, expected, 2e-6)


@pytest.mark.parametrize("dims", [63, 64])
@pytest.mark.parametrize("tokens", [(2, 3), (1, 1), (2, 0)])
def test_a_head_takes_the_most_dims(xp, dims, tokens):
    random = np.random.default_rng(0)
    shape = (tokens[0], *[1] * (dims - 3), tokens[1])
    x, w = random.normal(size=(*tokens, 4)), random.normal(size=(9, 4))
    index, scale = random.integers(9, size=(*tokens, 2)), random.uniform(1, 2, size=tokens)
    logits, picks = exactly(x) @ exactly(w).T, exactly(index).long()
    head = xp.asarray(x).reshape(*shape, 4), xp.asarray(w)
    index, scale = xp.asarray(index).reshape(*shape, 2), xp.asarray(scale).reshape(shape)

    total = fusedops.linear_cross_entropy(*head, index[..., 0], reduction="sum")
    assert_near(total, loss_of(logits, picks[..., 0], reduction="sum"), 1e-12)
    out = xp.zeros(shape[::-1]).T
    assert fusedops.linear_cross_entropy(*head, index[..., 0], reduction="none", out=out) is out
    assert_near(out.reshape(tokens), loss_of(logits, picks[..., 0], reduction="none"), 1e-12)
    stats = fusedops.linear_token_logprobs(*head, index, scale=scale, entropy=True)
    assert [each.shape for each in stats] == [(*shape, 2), shape, shape]
    expected = stats_of(logits, picks, exactly(scale.reshape(tokens)), entropy=True)
    for result, wanted in zip(stats, expected, strict=True):
        assert_near(result.reshape(wanted.shape), wanted, 1e-12)


LAYOUTS = {
    "dense": lambda x, w: (x, w),
    "sliced input": lambda x, w: (x[:, :-1], w),
    "transposed input": lambda x, w: (x.T.copy().T, w),
    "transposed weight": lambda x, w: (x, w.T.copy().T),
    "strided weight": lambda x, w: (x, w.repeat(2, 1)[:, ::2]),
}


def head_of(xp, layout, dtype, tokens, hidden, classes):
    """Arrays whose logits even bfloat16 holds, and those logits."""
    random = np.random.default_rng(0)
    x = random.integers(-1, 2, (4, tokens // 4, hidden)) / 4
    w, bias = (random.integers(-1, 2, shape) / 4 for shape in [(classes, hidden), classes])
    x, w, bias = (xp.asarray(each.astype(dtype)) for each in (x, w, bias))
    x, w = LAYOUTS[layout](x, w)
    index = xp.asarray(random.integers(classes, size=x.shape[:-1]))
    return x, w, bias, index, exactly(x) @ exactly(w).T + exactly(bias)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("form", ["loss", "skipping", "logprobs"])
def test_a_numpy_head_stays_within_its_workspace(layout, dtype, form):
    tokens, limit = 640, MIB
    x, w, bias, index, logits = head_of(np, layout, dtype, tokens, 512, 600)
    options = {"linear_bias": bias, "max_workspace_bytes": limit}
    if form == "logprobs":
        expected = stats_of(logits, exactly(index))[0]
    else:
        index[:, ::9] = -100
        expected = loss_of(logits, exactly(index), reduction="none")
        options |= {"reduction": "none", "dtype": "float32", "skip_ignored": form == "skipping"}

    def call():
        if form == "logprobs":
            return fusedops.linear_token_logprobs(x, w, index, **options).logprobs
        return fusedops.linear_cross_entropy(x, w, index, **options)

    assert_near(call(), expected, 2e-6)
    numpys_buffers = 80 << 10
    assert peak_of(call)[1] < limit + 64 * tokens + numpys_buffers


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_head_in_any_layout(xp, layout, dtype):
    x, w, bias, index, logits = head_of(xp, layout, dtype, 20, 8, 67)
    options = {"linear_bias": bias, "max_workspace_bytes": 2000}
    stats = fusedops.linear_token_logprobs(x, w, index, **options)
    assert_near(stats.logprobs, stats_of(logits, exactly(index))[0], 2e-6)
    index[:, 1] = -100
    loss = fusedops.linear_cross_entropy(x, w, index, skip_ignored=True, dtype="float32", **options)
    assert_near(loss, loss_of(logits, exactly(index)), 2e-6)
