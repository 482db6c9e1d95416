"""fusedops.nn, and a model that uses every operator."""

import copy
import inspect

import pytest
import torch
from inputs import random
from linear_oracle import distance
from token_oracle import loss_of, targets
from torch.nn import functional

import fusedops


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=0)


@pytest.mark.parametrize(
    "name", ["Softmax", "LogSoftmax", "CrossEntropyLoss", "LinearCrossEntropyLoss"]
)
def test_constructors_are_pytorchs(name):
    if not hasattr(torch.nn, name):
        pytest.skip(f"PyTorch {torch.__version__} has no {name}")
    ours, theirs = (
        [
            (each.name, each.kind, each.default)
            for each in inspect.signature(getattr(module, name)).parameters.values()
        ]
        for module in (fusedops.nn, torch.nn)
    )
    assert ours[: len(theirs)] == theirs
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(theirs) :])


def test_slice_modules(real_device):
    x = random((2, 3, 4), torch.float64, real_device)
    close(fusedops.nn.LogSumExp((0, 2), keepdim=True)(x, scale=2), (2 * x).logsumexp((0, 2), True))
    for name in ("Softmax", "LogSoftmax"):
        ours, theirs = getattr(fusedops.nn, name), getattr(torch.nn, name)
        close(ours(1)(x, bias=x), theirs(1)(2 * x))
        for input in (x, x[0]):
            with pytest.warns(UserWarning):
                close(ours()(input), theirs()(input))


def test_cross_entropy_loss(real_device):
    x, target = random((5, 7), torch.float64, real_device), targets((5,), 7, real_device)
    theirs = torch.nn.CrossEntropyLoss(torch.rand(7), None, 2, None, "none", 0.1)
    ours = fusedops.nn.CrossEntropyLoss(torch.ones(7), None, 2, None, "none", 0.1, scale=3)
    ours.load_state_dict(theirs.state_dict())
    close(ours.to(x)(x, target), theirs.to(x)(3 * x, target))
    with pytest.raises(ValueError, match="softcap is -1"):
        fusedops.nn.CrossEntropyLoss(softcap=-1)


@pytest.mark.parametrize("out_features", [(), (2,)])
def test_linear_cross_entropy_loss(real_device, out_features):
    x, target = (
        random((5, 3), torch.float64, real_device),
        targets((5, *out_features), 7, real_device),
    )
    options = {
        "out_features": out_features,
        "bias": True,
        "weight": torch.rand(7).to(x),
        "dtype": x.dtype,
        "device": x.device,
    }
    ours = fusedops.nn.LinearCrossEntropyLoss(3, 7, z_loss=0.1, **options)
    assert list(ours.state_dict()) == ["weight", "linear.weight", "linear.bias"]
    logits = ours.linear(x).view(5, 7, *out_features).movedim(1, -1)
    close(ours(x, target), loss_of(logits, target, ours.weight, z_loss=0.1))
    if hasattr(torch.nn, "LinearCrossEntropyLoss"):
        theirs, ours.z_loss = torch.nn.LinearCrossEntropyLoss(3, 7, **options), 0
        ours.load_state_dict(theirs.state_dict())
        close(ours(x, target), theirs(x, target))


class Model(torch.nn.Module):
    """Attention over two halves of the keys, merged, with a head and a second loss."""

    def __init__(self, fused):
        super().__init__()
        self.fused, self.mix = fused, torch.nn.Linear(8, 8)
        self.loss = fusedops.nn.LinearCrossEntropyLoss(8, 77, bias=True)

    def forward(self, x, target):
        ops = fusedops if self.fused else torch
        halves = self.mix(x).unflatten(0, (2, -1))
        scores = x @ halves.mT
        parts, lses = ops.softmax(scores, -1) @ halves, ops.logsumexp(scores, -1)
        if self.fused:
            hidden = fusedops.merge_attention(parts, lses)[0]
            return self.loss(hidden, target) + fusedops.cross_entropy(hidden, target % 8)
        hidden = (lses.softmax(0)[..., None] * parts).sum(0)
        loss = functional.cross_entropy(self.loss.linear(hidden), target)
        return loss + functional.cross_entropy(hidden, target % 8)


@pytest.mark.parametrize(
    ("real_device", "mode"),
    [
        ("cpu", "default"),
        *[
            pytest.param("cuda", mode, marks=pytest.mark.gpu)
            for mode in ("default", "reduce-overhead")
        ],
    ],
)
def test_a_model_of_every_operator_trains_compiled(real_device, mode):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    plain = Model(fused=False).to(real_device)
    fused = copy.deepcopy(plain)
    fused.fused = True
    compiled = torch.compile(fused, fullgraph=True, mode=mode)
    optimizer = torch.optim.SGD([*plain.parameters(), *fused.parameters()], lr=0.5)
    x, target, losses = torch.randn(12, 8, device=real_device), targets((12,), 77, real_device), []
    for _ in range(6):
        for model in (plain, compiled):
            loss = model(x, target)
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    assert losses[1::2] == pytest.approx(losses[::2], rel=1e-5) and losses[-1] < 0.9 * losses[1]
    assert distance(fused.mix.weight, plain.mix.weight) < 1e-5 * plain.mix.weight.norm()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
