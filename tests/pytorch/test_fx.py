"""torch.fx.symbolic_trace of the modules and the functions."""

import pickle
import subprocess
import sys

import pytest
import torch
from inputs import random
from torch.nn import functional

import fusedops
from fusedops import nn

WEIGHT = torch.arange(1.0, 5, dtype=torch.float64)
# Each module, and the same in PyTorch's terms.
MODULES = {
    "LogSumExp": (lambda: nn.LogSumExp((0, 1), True), lambda m, x: x.logsumexp((0, 1), True)),
    "Softmax": (lambda: nn.Softmax(1), lambda m, x: x.softmax(1)),
    "Softmax with no dim": (nn.Softmax, lambda m, x: x.softmax(1)),
    "LogSoftmax": (lambda: nn.LogSoftmax(0), lambda m, x: x.log_softmax(0)),
    "CrossEntropyLoss": (
        lambda: nn.CrossEntropyLoss(WEIGHT, scale=2.0),
        lambda m, x, t: functional.cross_entropy(x * 2, t, m.weight),
    ),
    "LinearCrossEntropyLoss": (
        lambda: nn.LinearCrossEntropyLoss(4, 5, bias=True, dtype=torch.float64),
        lambda m, x, t: functional.cross_entropy(m.linear(x), t),
    ),
}


class Parent(torch.nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x, target=None):
        return self.child(x, target) if "Loss" in type(self.child).__name__ else self.child(x)


def assert_traces(module, reference, *inputs):
    traced = torch.fx.symbolic_trace(module)
    expected = reference(*inputs)
    upstream = torch.randn_like(expected)

    def both_passes(result, owner):
        return result, *torch.autograd.grad(result, [inputs[0], *owner.parameters()], upstream)

    wanted = both_passes(expected, module)
    for each in (traced, pickle.loads(pickle.dumps(traced))):
        torch.testing.assert_close(both_passes(each(*inputs), each), wanted, rtol=1e-9, atol=1e-14)
    return traced


@pytest.mark.filterwarnings("ignore:dim is None")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_modules(real_device, name, nested):
    make, reference = MODULES[name]
    module = make().to(real_device)
    inputs = random((3, 4), torch.float64, real_device), torch.arange(3, device=real_device)
    root = Parent(module) if nested else module
    traced = assert_traces(root, lambda *a: reference(module, *a), *inputs[: 1 + ("Loss" in name)])
    assert b"fusedops._" not in pickle.dumps(traced)


def test_a_traced_module_keeps_its_keywords():
    x = random((3, 4), torch.float64)
    result = torch.fx.symbolic_trace(nn.Softmax(1))(x, scale=2, bias=x)
    torch.testing.assert_close(result, (3 * x).softmax(1), rtol=1e-12, atol=0)


class Functions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Parameter(random((4, 4), torch.float64))
        self.register_buffer("constant", random((3, 4), torch.float64, grad=False))

    def forward(self, x, target):
        weights = fusedops.softmax(self.constant, -1, bias=x)
        scores = fusedops.log_softmax(x, axis=x.dim() - 1, scale=x.shape[1] ** -0.5)
        lse = fusedops.logsumexp(x, axis=1, keepdims=True, mask=x > -1)[:, 0]
        output, merged = fusedops.merge_attention([self.constant, weights], [lse, scores[:, 0]])
        stats = fusedops.token_logprobs(output, target, entropy=True)
        logprobs, _, _ = fusedops.linear_token_logprobs(x, self.head, target)
        loss = fusedops.cross_entropy(self.constant, target, reduction="none")
        loss = loss + fusedops.divergence(x, self.constant, beta=0.5, mask=target > 0)
        loss = loss + fusedops.linear_divergence(x, self.head, self.constant, self.head.detach())
        return (
            merged
            + stats.entropy
            + logprobs
            + loss
            + fusedops.linear_cross_entropy(x, self.head, target)
        )


def test_each_function_is_one_node():
    module, x = Functions(), random((3, 4), torch.float64)
    traced = assert_traces(module, module, x.abs(), torch.arange(3))
    names = [node.target.__name__ for node in traced.graph.nodes if node.op == "call_function"]
    operators = set(fusedops.__all__) - {"TokenStats", "enable", "enabled", "disable"}
    assert sorted(name for name in names if name in operators) == sorted(operators)


def test_the_very_first_call_may_be_traced():
    program = """
import fusedops, torch
print(torch.fx.symbolic_trace(lambda x: fusedops.softmax(x, 0))(torch.zeros(2)).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[0.5, 0.5]\n"
