"""cross_entropy against probabilities on every back end, against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import layouts, random, relaid, shapes
from oracle import DTYPES
from soft_oracle import check_cross_entropy, probabilities

import fusedops
from fusedops import _plans

BF16 = torch.bfloat16
SHAPES = [(33, 10), (3, 1003), (2, 2048), (2, 21, 5, 8), (12,)]


def tokens_of(shape):
    return (shape[0], *shape[2:]) if len(shape) > 1 else ()


def options_for(names, target):
    """It takes the masked-out classes' probabilities away."""
    shape, device = target.shape, target.device
    classes = shape[min(1, len(shape) - 1)]
    options = {
        "weight": torch.rand(classes, device=device) + 0.1,
        "label_smoothing": 0.2,
        "scale": -0.7,
        "softcap": 4.0,
        "z_loss": 0.05,
        "token_weight": torch.randn(tokens_of(shape), device=device),
        "mask": torch.rand(shape, device=device) < 0.8,
    }
    options["mask"].narrow(min(1, len(shape) - 1), 0, min(classes, 1)).fill_(True)
    if "mask" in names:
        target.detach().mul_(options["mask"])
    return {name: options[name] for name in names}


OPTIONS = ["weight", "label_smoothing", "scale", "softcap", "z_loss", "token_weight", "mask"]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "dtypes",
    [*zip(DTYPES, DTYPES, strict=True), (BF16, torch.float32), (torch.float32, torch.float64)],
    ids=str,
)
@pytest.mark.parametrize("trained", [False, True])
def test_values_and_gradients(device, dtypes, trained):
    for shape, reduction in zip(SHAPES, ["mean", "none", "sum", "none", "mean"], strict=True):
        target = probabilities(shape, dtypes[1], device, grad=trained)
        result, _ = check_cross_entropy(
            random(shape, dtypes[0], device), target, reduction=reduction
        )
        assert result.dtype == dtypes[0]


@pytest.mark.sanitize
@pytest.mark.parametrize("names", [*([each] for each in OPTIONS), OPTIONS], ids="+".join)
def test_options(device, names):
    for shape, dtype in zip(SHAPES, [torch.float32, BF16, BF16, torch.float32, BF16], strict=True):
        target = probabilities(shape, dtype, device, grad=len(names) > 1)
        options = options_for(names, target)
        check_cross_entropy(random(shape, dtype, device), target, 64, torch.float32, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("names", [[], ["label_smoothing", "scale", "z_loss"]], ids=str)
@pytest.mark.parametrize(
    "dtypes", [*zip(DTYPES[:3], DTYPES[:3], strict=True), (BF16, torch.float32)], ids=str
)
def test_a_thread_takes_few_classes_whole(kernel_device, names, dtypes):
    for shape in [(301, 1), (700, 15), (130, 64), (2, 21, 9, 15), (150, 6, 3)]:
        logits = random(shape, dtypes[0], kernel_device)
        target = probabilities(shape, dtypes[1], kernel_device)
        if shape[1] > 1 and not names:
            logits.detach()[::2, 0], target[::2, 0] = -math.inf, 0
        options = options_for(names, target)
        with _plans.forced(strategy="packed"):
            for reduction in ("mean", "none"):
                check_cross_entropy(logits, target, 64, reduction=reduction, **options)
            assert _plans.last()["strategy"] == "packed"


@pytest.mark.parametrize("name", ["scale", "weight", "token_weight"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_trained_option(device, name, reduction):
    for shape in SHAPES[:4]:
        target = probabilities(shape, device=device)
        options = options_for(OPTIONS, target) | {"scale": torch.tensor(1.5, device=device)}
        options[name].requires_grad_()
        logits = random(shape, device=device, grad=name != "scale" or reduction == "mean")
        check_cross_entropy(logits, target, 64, reduction=reduction, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("names", [["label_smoothing"], OPTIONS], ids=["plain", "all"])
@pytest.mark.parametrize(
    "plan",
    [
        {"lanes": 8},
        {"lanes": 32, "threads": 32, "splits": 3},
        {"lanes": 32, "threads": 64, "splits": 2, "join": "grid"},
        {"strategy": "columns", "lanes": 2, "splits": 2},
    ],
    ids=str,
)
def test_every_team(kernel_device, names, plan):
    for dtype in (BF16, torch.float32):
        target = probabilities((3, 4607), dtype, kernel_device)
        with _plans.forced(**plan):
            check_cross_entropy(
                random(target.shape, BF16, kernel_device),
                target,
                64,
                torch.float32,
                **options_for(names, target),
            )
            assert _plans.last()["lanes"] == plan["lanes"]


@settings(max_examples=25)
@given(data=st.data())
def test_any_layout(device, data):
    shape = data.draw(shapes(max_elements=6000).filter(len))
    dtypes = [data.draw(st.sampled_from(DTYPES)) for _ in range(2)]
    target = probabilities(shape, dtypes[1], device, grad=data.draw(st.booleans()))
    options = options_for(data.draw(st.sets(st.sampled_from(OPTIONS))), target)
    logits = random(shape, dtypes[0], device)
    logits, target = [relaid(each, **data.draw(layouts(len(shape)))) for each in (logits, target)]
    check_cross_entropy(logits, target, 256, reduction="none", **options)


@pytest.mark.parametrize("classes", [3, 700])
def test_a_probability_of_0_adds_nothing(device, classes):
    logits = torch.full((2, classes), -math.inf, device=device)
    target = torch.zeros_like(logits)
    logits[:, :2], target[:, 0], target[0, 1], target[1, 2] = 0, 0.25, 0.75, 0.75
    losses = fusedops.cross_entropy(logits, target, reduction="none")
    assert losses.tolist() == [pytest.approx(math.log(2)), math.inf]
    check_cross_entropy(logits[:1].requires_grad_(), target[:1].requires_grad_())


@pytest.mark.parametrize("classes", [4, 900])
@pytest.mark.parametrize("spread", [0.0, 1e-9])
def test_a_confident_prediction(device, classes, spread):
    logits, target = (
        torch.randn(5, classes, device=device),
        torch.full((5, classes), spread, device=device),
    )
    logits[:, 2], target[:, 2] = 22, 1
    check_cross_entropy(logits.requires_grad_(), target, 128, reduction="none")


def test_far_from_0(device):
    logits = (random((4, 600), device=device, grad=False) - 1e6).requires_grad_()
    check_cross_entropy(logits, probabilities(logits.shape, device=device), reduction="none")


def test_the_same_as_pytorch(real_device):
    logits, target = (
        random((6, 9, 4), device=real_device),
        probabilities((6, 9, 4), device=real_device),
    )
    options = options_for(["weight", "label_smoothing"], target)
    expected = torch.nn.functional.cross_entropy(logits, target, **options)
    torch.testing.assert_close(fusedops.cross_entropy(logits, target, **options), expected)
    with fusedops.enabled():
        switched = torch.nn.functional.cross_entropy(logits, target, **options)
    torch.testing.assert_close(switched, expected)
    assert "SoftLoss" in switched.grad_fn.name()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 3_000_001), (700, 50257), (4096, 1000), (4, 21, 100, 100)], ids=str
)
def test_large(shape):
    check_cross_entropy(
        random(shape, BF16, "cuda"), probabilities(shape, device="cuda"), dtype=torch.float32
    )
