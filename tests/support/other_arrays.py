"""Calls of every operator on NumPy or CuPy arrays, each with its float64 result."""

from typing import NamedTuple

import numpy as np
import torch
from token_oracle import loss_of, stats_of

import fusedops

TOKENS, HIDDEN, CLASSES = 6, 8, 67


class Foreign:
    """A producer from before DLPack 1.0, with nothing but the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def exactly(array):
    on_host = array.get() if hasattr(array, "get") else array
    return torch.from_numpy(np.array(on_host, "float64"))


def assert_near(array, expected, rtol):
    torch.testing.assert_close(exactly(array), expected, rtol=rtol, atol=0)


class Case(NamedTuple):
    operator: object
    arrays: dict
    options: dict
    expected: list

    def run(self, outs=None, **changes):
        """Returns a list, as it takes `outs`."""
        out = outs[0] if outs and len(outs) == 1 else outs
        results = self.operator(**{**self.arrays, **self.options, **changes}, out=out)
        results = results if isinstance(results, tuple) else [results]
        return [each for each in results if each is not None]


def _recipes():
    def quarters(*shape):  # which every dtype holds, as it does sums of eight of their products
        return torch.randint(-4, 5, shape).double() / 4

    z, bias, weight = quarters(TOKENS, CLASSES), quarters(CLASSES), quarters(CLASSES) + 2
    x, w, scale = quarters(TOKENS, HIDDEN), quarters(CLASSES, HIDDEN), quarters(TOKENS) + 2
    outputs, lses = quarters(3, TOKENS, HIDDEN) + 2, quarters(3, TOKENS) + 2
    index, logits = torch.randint(CLASSES, (TOKENS,)), x @ w.T + bias
    scores, head = z * weight + bias, {"input": x, "linear_weight": w, "linear_bias": bias}
    slices = {"input": z, "scale": weight, "bias": bias}, {"dim": 1}
    small = {"max_workspace_bytes": 1500}
    return {
        "logsumexp": (*slices, [scores.logsumexp(1)]),
        "softmax": (*slices, [scores.softmax(1)]),
        "log_softmax": (*slices, [scores.log_softmax(1)]),
        "merge_attention": (
            {"outputs": outputs, "lses": lses},
            {},
            [(lses.softmax(0)[..., None] * outputs).sum(0), lses.logsumexp(0)],
        ),
        "cross_entropy": (
            {"input": z, "target": index, "weight": weight},
            {},
            [loss_of(z, index, weight)],
        ),
        "token_logprobs": (
            {"logits": z, "index": index, "scale": scale},
            {"entropy": True},
            stats_of(z, index, scale, entropy=True),
        ),
        "linear_cross_entropy": (
            {**head, "target": index, "weight": weight},
            {"reduction": "none", **small},
            [loss_of(logits, index, weight, reduction="none")],
        ),
        "linear_token_logprobs": (
            {**head, "index": index, "scale": scale},
            {"entropy": True, **small},
            stats_of(logits, index, scale, entropy=True),
        ),
    }


NAMES = list(_recipes())


def case_of(name, xp, dtype="float32"):
    tensors, options, expected = _recipes()[name]
    arrays = {
        key: xp.asarray(each.numpy().astype(dtype if each.is_floating_point() else "int32"))
        for key, each in tensors.items()
    }
    return Case(getattr(fusedops, name), arrays, options, expected)
