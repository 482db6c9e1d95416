"""Whatever stands in an argument's place, a call ends as it would with no shortcut."""

import math

import numpy as np
import pytest
import torch
from shortcut_cases import CASES, Maker, assert_identical, watching_shortcuts, without_shortcuts

import fusedops
import fusedops.library

ON_SLICES = ["input", "dim", "scale", "bias", "mask", "dtype"]
OF_LOSSES = ["input", "target", "weight", "ignore_index", "reduction", "label_smoothing"]
OF_LOSSES += ["scale", "softcap", "z_loss", "token_weight", "dtype", "check_targets"]
OF_LOGPROBS = ["index", "scale", "softcap", "entropy", "ignore_index", "details"]
OF_DIVERGENCES = ["beta", "temperature", "mask", "reduction", "dtype"]
OF_HEADS = ["linear_weight", "linear_bias", "max_workspace_bytes"]
ARGUMENTS = {
    "logsumexp: plain": [*ON_SLICES, "keepdim"],
    "softmax: plain": [*ON_SLICES, "axis"],
    "merge_attention: listed": ["outputs", "lses", "dim", "base"],
    "merge_attention: stacked": ["outputs", "lses", "dim", "base"],
    "cross_entropy: mean": [*OF_LOSSES, "mask"],
    "cross_entropy: probabilities, mean": [*OF_LOSSES, "mask"],
    "divergence: mean": ["logits", "teacher_logits", *OF_DIVERGENCES],
    "token_logprobs: plain": ["logits", *OF_LOGPROBS],
    "linear_cross_entropy: mean": [*OF_LOSSES, *OF_HEADS, "skip_ignored", "details"],
    "linear_token_logprobs: plain": ["input", *OF_LOGPROBS, *OF_HEADS],
}
PLAIN = [None, True, False, "sum", "", (), [], (0, 0), (1, 2.0), [None], object(), 1j]
PLAIN += [0, 1, -1, 3, -4, 2**31, 2**63, -(2**63), 10**400, np.int64(1), np.float64(0.5)]
PLAIN += [0.0, 0.5, -0.5, 1.5, 1e-50, 1e50, math.inf, math.nan]
SHAPES = [(), (1,), (0,), (5,), (6,), (16,), (1, 1), (6, 1), (6, 16), (16, 8), (4, 3, 5), (1,) * 7]


class Subclass(torch.Tensor):
    pass


def tensors(usual):
    m = Maker("cpu")
    yield from (torch.float16, torch.int64, np.float32, np.ones(6))
    for shape in SHAPES:
        yield from (m.weights(*shape), m.weights(*shape, dtype=torch.float64), m.mask(*shape))
        yield from (m.weights(*shape).requires_grad_(), m.classes(4, *shape))
    if isinstance(usual, torch.Tensor):
        usual = usual.detach()
        yield from (usual.as_subclass(Subclass), usual.to("meta"), usual.to_sparse())
        yield from (torch._neg_view(-usual), usual + 16, usual.to(torch.int16), [usual])


def outcome(case, arguments):
    try:
        return case.call(arguments)
    except Exception as error:
        return type(error), str(error)


def assert_same_outcome(case, arguments):
    actual = outcome(case, arguments)
    with without_shortcuts():
        expected = outcome(case, arguments)
    if isinstance(expected, tuple) or isinstance(actual, tuple):
        assert actual == expected
    else:
        assert [type(each) for each in actual] == [type(each) for each in expected]
        assert_identical([*map(torch.as_tensor, actual)], [*map(torch.as_tensor, expected)])


@pytest.mark.parametrize("name", ARGUMENTS)
def test_tensors(name):
    case = CASES[name]
    usual = case.draw(Maker("cpu"))
    for argument in ARGUMENTS[name]:
        for value in *PLAIN, *tensors(usual.get(argument)):
            assert_same_outcome(case, usual | {argument: value})


def as_numpy(value):
    if isinstance(value, (list, tuple)):
        return type(value)(map(as_numpy, value))
    if isinstance(value, torch.dtype):
        return getattr(np, str(value).removeprefix("torch."))
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def drawn_in_numpy(name, dtype=torch.float32):
    return {key: as_numpy(each) for key, each in CASES[name].draw(Maker("cpu", dtype)).items()}


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("linear")])
def test_numpy_takes_the_same_options(name):
    fusedops.softmax(np.ones(2), 0)  # the first call makes NumPy known
    for dtype in torch.float16, torch.float32, torch.float64:
        with watching_shortcuts() as taken:
            assert_same_outcome(CASES[name], drawn_in_numpy(name, dtype))
        assert taken == [True]


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if not name.startswith("linear")])
def test_numpy(name):
    usual, m = drawn_in_numpy(name), Maker("cpu")
    values = [*PLAIN, np.float16, np.dtype("float64"), np.int32, torch.float32, torch.ones(5)]
    for shape in SHAPES:
        floats = m.weights(*shape).numpy()
        values += [floats, floats.astype(float), floats.astype(">f4"), np.ma.array(floats)]
        values += as_numpy([m.mask(*shape), m.classes(4, *shape)])
        values.append(np.broadcast_to(np.float32(2), shape))
    for argument in ARGUMENTS[name]:
        for value in values:
            assert_same_outcome(CASES[name], usual | {argument: value})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_operand_on_another_device(name):
    usual = CASES[name].draw(Maker("cuda"))
    for argument in ARGUMENTS[name]:
        given = usual.get(argument)
        for value in torch.tensor(0.5), given.cpu() if isinstance(given, torch.Tensor) else None:
            assert_same_outcome(CASES[name], usual | {argument: value})
