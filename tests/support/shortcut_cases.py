"""Small calls of every kind, and the means to run one with and without its shortcut."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import fusedops
from fusedops import _C

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FORWARD = [name for name in vars(_C) if name.startswith("try_") and "backward" not in name]


class Case(NamedTuple):
    """`draw` takes a Maker, and gives the function's arguments by name."""

    function: Callable
    draw: Callable
    has_quick_backward: bool = True

    def call(self, arguments):
        results = self.function(**arguments)
        listed = results if isinstance(results, tuple) else [results]
        return [each for each in listed if each is not None]


class Maker:
    """The same numbers each time. `leaves` gathers those that are trained."""

    def __init__(self, device, dtype=f32):
        self._device, self._dtype, self.leaves = device, dtype, []
        self._generator = torch.Generator().manual_seed(1)

    def fixed(self, *shape, dtype=None):
        return torch.randn(shape, generator=self._generator).to(self._device, dtype or self._dtype)

    def trained(self, *shape, dtype=None, view=lambda each: each):
        self.leaves.append(view(self.fixed(*shape, dtype=dtype)).requires_grad_())
        return self.leaves[-1]

    def mask(self, *shape):
        return self.fixed(*shape) > -1

    def weights(self, *shape, dtype=None):
        return self.fixed(*shape, dtype=dtype).abs() + 0.1

    def classes(self, count, *shape, dtype=torch.int64):
        drawn = torch.randint(count, shape, generator=self._generator)
        drawn.view(-1)[:1] = 2  # for ignore_index
        return drawn.to(self._device, dtype)


def transposed(tensor):
    return tensor.transpose(0, -1)


def strided(tensor):
    return tensor[..., ::2]


def _slices():
    options = {
        "plain": lambda m: {},
        "scale": lambda m: {"scale": 0.3},
        "whole scale": lambda m: {"scale": -2},
        "mask": lambda m: {"mask": m.mask(5)},
        "fixed operands": lambda m: {"scale": m.fixed(3, 1), "bias": m.fixed(5, dtype=f32)},
        "0-d scale": lambda m: {"scale": m.fixed(dtype=f64)},
        "trained bias": lambda m: {"bias": m.trained(4, 3, 5)},
        "wider bias": lambda m: {"bias": m.trained(4, 3, 5, dtype=f64), "scale": 0.5},
        "all trained": lambda m: {
            "scale": m.trained(4, 3, 5),
            "bias": m.trained(4, 3, 5),
            "mask": m.mask(4, 1, 5),
        },
        "dtype": lambda m: {"dtype": f64},
        "transposed": lambda m: {"input": m.trained(5, 3, 4, view=transposed)},
        "strided": lambda m: {"input": m.trained(4, 3, 10, view=strided)},
        "broadcast input": lambda m: {"input": m.fixed(3, 1), "bias": m.trained(4, 3, 5)},
        "summed bias": lambda m: {"bias": m.trained(5), "scale": 0.5},
        "summed scale": lambda m: {"scale": m.trained(3, 1), "bias": m.trained(4, 3, 5)},
        "summed input": lambda m: {"input": m.trained(3, 1), "bias": m.trained(4, 3, 5)},
        "all summed": lambda m: {
            "input": m.trained(4, 3, 1),
            "scale": m.trained(dtype=f64),
            "bias": m.trained(3, 5),
        },
        "long": lambda m: {"input": m.trained(2, 3, 200)},
        "empty": lambda m: {"input": m.trained(0, 3, 5)},
    }
    of_logsumexp = {
        "keepdim": lambda m: {"dim": 0, "keepdim": True},
        "dims": lambda m: {"dim": (0, -1), "mask": m.mask(3, 5)},
        "listed dims": lambda m: {"dim": [2, 1], "keepdim": True, "dtype": f16},
        "all dims": lambda m: {"dim": ()},
    }

    def draw(own, m):
        given = {"dim": -1} | own(m)
        return given if "input" in given else given | {"input": m.trained(4, 3, 5)}

    for function in fusedops.logsumexp, fusedops.softmax, fusedops.log_softmax:
        more = of_logsumexp if function is fusedops.logsumexp else {}
        for name, own in (options | more).items():
            yield name, Case(function, functools.partial(draw, own))


def _merges():
    def listed(m, count, outputs=Maker.trained, lses=Maker.trained, dtype=f32):
        parts = [outputs(m, 3, 8) for _ in range(count)]
        dtype = f64 if parts[0].dtype == f64 else dtype
        return {"outputs": parts, "lses": tuple([lses(m, 3, dtype=dtype) for _ in parts])}

    def stacked(m):
        outputs = m.trained(8, 2, 3, view=transposed)
        return {"outputs": outputs, "lses": m.trained(3, 2, dtype=f64), "dim": 1, "base": 2}

    merge = fusedops.merge_attention
    yield "listed", Case(merge, lambda m: listed(m, 2))
    yield "many", Case(merge, lambda m: listed(m, 12))
    yield "fixed lses", Case(merge, lambda m: listed(m, 2, lses=Maker.fixed))
    yield "fixed outputs", Case(merge, lambda m: listed(m, 2, outputs=Maker.fixed))
    yield "narrow lses", Case(merge, lambda m: listed(m, 2, dtype=f16), False)
    yield "stacked", Case(merge, stacked)


_OF_LOSSES = {
    "mean": lambda m: {},
    "sum": lambda m: {"reduction": "sum", "ignore_index": 2},
    "none": lambda m: {"reduction": "none", "ignore_index": 2, "label_smoothing": 0.1},
    "weight": lambda m: {"weight": m.weights(16), "label_smoothing": 0.2},
    "numbers": lambda m: {"scale": 2, "softcap": 3.0, "z_loss": 0.01, "label_smoothing": 0},
    "token_weight": lambda m: {"token_weight": m.fixed(6), "ignore_index": None},
    "dtype": lambda m: {"dtype": f32},
    "wide": lambda m: {"dtype": f64, "weight": m.weights(16, dtype=f64)},
    "int32": lambda m: {"target": m.classes(16, 6, dtype=torch.int32)},
}
_OF_LOGPROBS = {
    "plain": lambda m: {},
    "entropy": lambda m: {"entropy": True, "scale": 0.7, "softcap": 5},
    "ignore_index": lambda m: {"ignore_index": 2},
    "several": lambda m: {"index": m.classes(16, 6, 3)},
    "many": lambda m: {"index": m.classes(16, 6, _C.MOST_UNSORTED_PICKS + 1)},
}


def _drawn(usual, own, m):
    """Only what the case lacks is drawn, so that every leaf is used."""
    given = own(m)
    return given | {name: draw(m) for name, draw in usual.items() if name not in given}


def _on_tokens(function, usual, cases):
    for name, own in cases.items():
        yield name, Case(function, functools.partial(_drawn, usual, own), name != "many")


def _tokens():
    def of_each_token(m):
        logits = m.trained(6, 16)
        return {
            "logits": logits,
            "scale": m.weights(6, dtype=torch.result_type(logits, m.fixed(1, dtype=f32))),
        }

    usual = {"input": lambda m: m.trained(6, 16), "target": lambda m: m.classes(16, 6)}
    more = {
        "mask": lambda m: {
            "mask": m.fixed(16) < 9,
            "label_smoothing": 0.1,
            "weight": m.weights(16),
        },
        "images": lambda m: {"input": m.trained(2, 16, 3), "target": m.classes(16, 2, 3)},
        "one token": lambda m: {"input": m.trained(16), "target": m.classes(16)},
        "transposed": lambda m: {"input": m.trained(16, 6, view=transposed)},
    }
    yield from _on_tokens(fusedops.cross_entropy, usual, _OF_LOSSES | more)
    usual = {"logits": lambda m: m.trained(6, 16), "index": lambda m: m.classes(16, 6)}
    more = {
        "scales": of_each_token,
        "batch": lambda m: {
            "logits": m.trained(2, 3, 32, view=strided),
            "index": m.classes(16, 2, 3),
        },
    }
    yield from _on_tokens(fusedops.token_logprobs, usual, _OF_LOGPROBS | more)


def _soft():
    usual = {"input": lambda m: m.trained(6, 16), "target": lambda m: m.weights(6, 16)}
    cases = {name: _OF_LOSSES[name] for name in ("mean", "weight", "numbers", "dtype", "wide")}
    cases["images"] = lambda m: {"input": m.trained(2, 16, 3), "target": m.weights(2, 16, 3)}
    cases["wider"] = lambda m: {"target": m.weights(6, 16, dtype=f64), "reduction": "none"}
    named = {f"probabilities, {name}": own for name, own in cases.items()}
    yield from _on_tokens(fusedops.cross_entropy, usual, named)
    usual = {"logits": lambda m: m.trained(6, 16), "teacher_logits": lambda m: m.fixed(6, 16)}
    cases = {
        "mean": lambda m: {},
        "reverse": lambda m: {"beta": 1, "temperature": 0.7, "mask": m.mask(6), "dtype": f16},
        "mixture": lambda m: {"beta": 0.4, "reduction": "none"},
        "one token": lambda m: {"logits": m.trained(16), "teacher_logits": m.fixed(16, dtype=f64)},
    }
    yield from _on_tokens(fusedops.divergence, usual, cases)


def _heads():
    usual = {"input": lambda m: m.trained(6, 8), "linear_weight": lambda m: m.trained(16, 8)}
    more = {
        "frozen": lambda m: {"linear_weight": m.fixed(16, 8), "ignore_index": 2},
        "only a bias": lambda m: {
            "input": m.fixed(6, 8),
            "linear_weight": m.fixed(16, 8),
            "linear_bias": m.trained(16),
        },
        "bias": lambda m: {"linear_bias": m.trained(16), "input": m.trained(8, 6, view=transposed)},
        "chunks": lambda m: {"max_workspace_bytes": 1024},
    }
    of_loss = _OF_LOSSES | more | {"options": lambda m: {"options": object()}}
    yield from _on_tokens(
        fusedops.linear_cross_entropy, usual | {"target": lambda m: m.classes(16, 6)}, of_loss
    )
    yield from _on_tokens(
        fusedops.linear_token_logprobs,
        usual | {"index": lambda m: m.classes(16, 6)},
        _OF_LOGPROBS | more,
    )


CASES = {
    f"{case.function.__name__}: {name}": case
    for family in (_slices, _merges, _tokens, _soft, _heads)
    for name, case in family()
}


@contextlib.contextmanager
def watching_shortcuts():
    """Gives a list that says of each call whether its shortcut took it."""

    def watched(shortcut, *arguments):
        result = shortcut(*arguments)
        taken.append(result is not None)
        return result

    taken = []
    with pytest.MonkeyPatch.context() as patch:
        for name in FORWARD:
            patch.setattr(_C, name, functools.partial(watched, getattr(_C, name)))
        yield taken


@contextlib.contextmanager
def without_shortcuts():
    with pytest.MonkeyPatch.context() as patch:
        for name in FORWARD:
            patch.setattr(_C, name, lambda *_: None)
        yield


def assert_identical(actual, expected, atol=0):
    """Lists of tensors, or of None."""
    assert [each is None for each in actual] == [each is None for each in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None:
            torch.testing.assert_close(
                ours, theirs, rtol=0, atol=atol, equal_nan=True, check_stride=True
            )
            assert (ours.requires_grad, ours._version) == (theirs.requires_grad, theirs._version)
