"""NumPy's and ml_dtypes' scalars as the number options of a loss."""

import ml_dtypes
import numpy as np
import pytest
import torch
from inputs import random
from token_oracle import loss_of, targets

import fusedops

OPTIONS = ["scale", "softcap", "z_loss", "label_smoothing"]


def losses(input, weight, target, **options):
    from_logits = fusedops.cross_entropy(input @ weight.T, target, **options)
    return from_logits, fusedops.linear_cross_entropy(input, weight, target, **options)


def check(function, device, dtype, **options):
    operands = random((5, 8), dtype, device), random((7, 8), dtype, device)
    target, upstream = targets((5,), 7, device), torch.rand((), device=device) + 0.5
    input, weight = leaves = [each.detach().double().requires_grad_() for each in operands]
    exact = loss_of(input @ weight.T, target, **{k: float(v) for k, v in options.items()})
    wanted = [exact, *torch.autograd.grad(exact, leaves, upstream.double())]
    for loss in function(*operands, target, **options):
        got = [loss, *torch.autograd.grad(loss, operands, upstream.to(dtype), retain_graph=True)]
        for ours, theirs in zip(got, wanted, strict=True):
            assert (ours - theirs).norm() <= 100 * torch.finfo(dtype).eps * theirs.norm()


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
def test_eager(real_device, kind):
    check(losses, real_device, torch.float64, **dict.fromkeys(OPTIONS, kind(0.3)))


@pytest.mark.parametrize(
    ("kind", "names", "fullgraph"),
    [
        (np.float64, OPTIONS, True),
        (np.float32, ["scale"], True),
        # The compiler can't read these values, and can't hold ml_dtypes' at all.
        (np.float32, OPTIONS, False),
        (ml_dtypes.bfloat16, OPTIONS, False),
    ],
)
def test_compiled(real_device, kind, names, fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(losses, fullgraph=fullgraph, backend="aot_eager")
    for value in (0.3, 0.7):
        check(compiled, real_device, torch.float32, **dict.fromkeys(names, kind(value)))
