"""Tensors and NumPy arrays get the same answer to the same arguments, good or bad."""

import math
import random
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import fusedops

DRAWS = 300
BAD_SHARE = 0.07  # for each argument
FLOATS = ["float16", "float32", "float64"]


class Draw:
    """Each method gives a good argument, or now and then a bad one."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)

    def pick(self, good, bad=()):
        return self.random.choice(bad if bad and self.random.random() < BAD_SHARE else good)

    def shape(self, least=1):
        return tuple(self.pick([1, 2, 3, 5]) for _ in range(self.pick(range(least, 4))))

    def spoiled(self, shape):
        return self.pick([shape], [(*shape, 7), (7, *shape), (*shape[:-1], 7), shape[1:]])

    def floats(self, shape, dtype):
        return np.asarray(self.numbers.uniform(0.5, 2, self.spoiled(shape)), dtype)

    def indices(self, shape, classes):
        dtype = self.pick(["int64", "int32", "int16", "uint8"], ["bool"])
        classes = self.pick([classes], [classes + 3])
        return np.asarray(self.numbers.integers(0, classes, self.spoiled(shape)), dtype)

    def part_of(self, shape):
        """A shape that broadcasts to it."""
        return tuple(self.pick([size, 1]) for size in shape[self.pick(range(len(shape) + 1)) :])

    def number(self, *bad):
        return self.pick([0.5, 1, np.float32(0.25), ml_dtypes.bfloat16(0.75)], ["1", 1j, *bad])

    def some(self, **options):
        return {name: value for name, value in options.items() if self.pick([True, False])}


def slices(draw, name):
    shape = draw.shape(0)
    dims = [-1, 0, *([(), (0,), [-1]] if name == "logsumexp" else [])]
    options = draw.some(
        scale=draw.pick([draw.number(), draw.floats(draw.part_of(shape), draw.pick(FLOATS))]),
        bias=draw.pick([draw.number(), draw.floats(draw.part_of(shape), draw.pick(FLOATS))]),
        mask=np.ones(draw.spoiled(draw.part_of(shape)), draw.pick(["bool"], ["int16", "float32"])),
        dtype=np.dtype(draw.pick(FLOATS)),
        **({"keepdim": draw.pick([True], [1])} if name == "logsumexp" else {}),
    )
    dim = draw.pick(dims, [5, (0, 0), None, 1.0, True])
    return (draw.floats(shape, draw.pick(FLOATS)), dim), options


def merge(draw, _):
    shape, options = draw.shape(2), draw.some(base=draw.pick([2, np.float32(3)], [1, "e", True]))
    if draw.pick([True, False]):
        outputs = [draw.floats(shape, draw.pick(FLOATS)) for _ in range(2)]
        lses = [draw.floats(shape[:-1], draw.pick(FLOATS)) for _ in range(draw.pick([2], [1]))]
        return (outputs, lses), options
    given = draw.floats(shape, draw.pick(FLOATS)), draw.floats(shape[:-1], draw.pick(FLOATS))
    return given, options | draw.some(dim=draw.pick([0, len(shape) - 2], [-1, 4, 0.0]))


def tokens(draw, name):
    shape, classes, dtype = draw.shape(), 4, draw.pick(FLOATS)
    options = draw.some(softcap=draw.number(0, math.inf), scale=draw.number(math.nan, 1e60))
    if name.startswith("linear"):
        weight = draw.floats((classes, 6), draw.pick([dtype], FLOATS))
        given = draw.floats((*shape, 6), dtype), weight
        options |= draw.some(linear_bias=draw.floats((classes,), dtype))
        if weight.ndim > 2:  # only tensors may have these dims
            return tokens(draw, name)
    elif name == "cross_entropy":
        given = (draw.floats((shape[0], classes, *shape[1:]), dtype),)
    else:
        given = (draw.floats((*shape, classes), dtype),)
    if name.endswith("logprobs"):
        scale = draw.floats(draw.part_of(shape), "float32")
        options |= draw.some(entropy=draw.pick([True], [1]), scale=scale)
        return (*given, draw.indices((*shape, *draw.pick([(), (2,)])), classes)), options
    options |= draw.some(
        weight=draw.floats((classes,), draw.pick([dtype, "float32"])),
        reduction=draw.pick(["none", "sum"], ["all", None]),
        ignore_index=draw.pick([1, np.int16(2)], [0.5, 2**63]),
        label_smoothing=draw.number(2),
        z_loss=draw.number(math.inf),
        dtype=np.dtype(draw.pick(FLOATS)),
        check_targets=draw.pick([True], [1]),
    )
    target = draw.indices(shape, classes)
    if given[0].ndim == 1 and target.shape == (1,):  # only tensors may have this dim
        return tokens(draw, name)
    return (*given, target), options


def as_pytorchs(value):
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    return [as_pytorchs(each) for each in value] if isinstance(value, list) else value


def answer(function, args, options):
    """The results, or the error without the words that name a kind of array."""
    try:
        results = function(*args, **options)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        kinds = r"torch\.|expected (integers|int64 or int32|a number or|a tensor or).*"
        return type(error), re.sub(kinds, "", str(error))
    listed = results if isinstance(results, tuple) else [results]
    return [torch.as_tensor(each) for each in listed if each is not None]


FAMILIES = {
    **dict.fromkeys(["logsumexp", "softmax", "log_softmax"], slices),
    "merge_attention": merge,
    **dict.fromkeys(["cross_entropy", "token_logprobs"], tokens),
    **dict.fromkeys(["linear_cross_entropy", "linear_token_logprobs"], tokens),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_same_answer(name):
    function, refused = getattr(fusedops, name), 0
    for seed in range(DRAWS):
        args, options = FAMILIES[name](Draw(seed), name)
        on_arrays = answer(function, args, options)
        converted = {key: as_pytorchs(value) for key, value in options.items()}
        on_tensors = answer(function, as_pytorchs(list(args)), converted)
        if isinstance(on_arrays, tuple) or isinstance(on_tensors, tuple):
            assert on_arrays == on_tensors, seed
            refused += 1
        else:
            # Each library makes its own products, and those are rounded to the input's dtype.
            rough = name.startswith("linear") and args[0].dtype == "float16"
            tolerances = {"rtol": 0.05, "atol": 0.05} if rough else {"rtol": 2e-3, "atol": 1e-5}
            torch.testing.assert_close(on_arrays, on_tensors, equal_nan=True, **tolerances)
    assert DRAWS // 10 < refused < DRAWS * 2 // 3


def test_what_each_keeps_of_its_own_library():
    logits, index = np.ones((2, 3), "float32"), np.zeros(2, "int64")
    deep = logits.reshape(2, 1, 1, 1, 1, 1, 3), index.reshape(2, 1, 1, 1, 1, 1)
    for args, options in [((logits, index), {"scale": np.ones(2)}), (deep, {})]:
        assert fusedops.token_logprobs(*args, **options).lse.dtype == np.float64
        options = {key: as_pytorchs(value) for key, value in options.items()}
        assert (
            fusedops.token_logprobs(*as_pytorchs(list(args)), **options).lse.dtype == torch.float32
        )
    args = [logits, index, np.ones(3)]
    assert fusedops.cross_entropy(*args, z_loss=1e39, dtype="float32") == math.inf
    with pytest.raises(ValueError, match="z_loss is"):
        fusedops.cross_entropy(*as_pytorchs(args), z_loss=1e39)
    args = [logits[0], index[:1]]
    assert fusedops.cross_entropy(*as_pytorchs(args)).item() == pytest.approx(math.log(3))
    with pytest.raises(ValueError, match="target has"):
        fusedops.cross_entropy(*args)
