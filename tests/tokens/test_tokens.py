"""cross_entropy and token_logprobs against float64: options, layouts and each way to launch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import SIZES, layouts, random, relaid, shapes
from oracle import DTYPES
from token_cases import LOSS_OPTIONS, PLANS, loss_options
from token_oracle import check_loss, check_stats, confident, targets

import fusedops
from fusedops import _plans


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", LOSS_OPTIONS, ids=str)
def test_loss_options(device, dtype, options):
    for shape in [(6, 1003), (3, 21, 5, 7), (11,)]:
        classes = shape[min(1, len(shape) - 1)]
        target = targets(shape[:1] + shape[2:] if len(shape) > 1 else (), classes, device)
        target.view(-1)[1::3] = -100
        check_loss(
            random(shape, dtype, device), target, **loss_options(options, classes, device, dtype)
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("margin", [6, 14, 25])
def test_confident_predictions(device, dtype, margin):
    target = targets((5,), 2001, device)
    logits = confident(random((5, 2001), dtype, device), target, margin)
    working = torch.promote_types(dtype, torch.float32)
    losses = check_loss(logits, target, reduction="none", dtype=working)
    gaps = logits.detach().double() - logits.detach().gather(1, target[:, None])
    others = gaps.exp().scatter(1, target[:, None], 0).sum(1)
    eps = torch.finfo(working).eps
    torch.testing.assert_close(losses.double(), others.log1p(), rtol=margin * eps, atol=0)
    entropy = check_stats(logits, target, entropy=True).entropy
    exact = logits.detach().double().log_softmax(-1)
    torch.testing.assert_close(entropy.double(), -(exact.exp() * exact).sum(-1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("picks", [(), (1,), (5,), (70,), (0,)])
@pytest.mark.parametrize("scale", [None, 0.7, "token", "sequence"])
def test_token_options(device, dtype, picks, scale):
    logits = random((2, 4, 203), dtype, device)
    logits.detach()[..., 100:140] = -math.inf
    index = targets((2, 3, *picks), 100, device, dtype=torch.int32)
    if isinstance(scale, str):
        scale = random((2, 3) if scale == "token" else (2, 1), device=device)
    for options in ({"entropy": True}, {"softcap": 4.0}, {"softcap": 30.0, "entropy": True}):
        check_stats(logits[:, :-1], index, scale=scale, **options)


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2)])
def test_each_result_alone_has_a_gradient(device, used):
    logits, scale = random((4, 300), device=device), random((4,), device=device)
    index = targets((4,), 300, device)
    check_stats(logits, index, entropy=True, used=used)
    check_stats(logits.detach(), index, entropy=True, scale=scale, used=used)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: "-".join(map(str, plan.values())))
def test_each_plan(kernel_device, dtype, plan):
    device, classes = kernel_device, 2311
    # In the head, the first and the last whole pack, and the tail.
    target = torch.tensor([0, 1, 70, classes - 12, classes - 1, -100], device=device)
    logits = random((len(target), classes), dtype, device)
    with _plans.forced(**plan):
        check_loss(logits.detach(), target)
        assert {
            key: _plans.last()[key] for key in plan if key in ("strategy", "join", "splits")
        }.items() <= plan.items()
        for options in (LOSS_OPTIONS[0], LOSS_OPTIONS[2], *LOSS_OPTIONS[4:]):
            check_loss(logits, target, **loss_options(options, classes, device))
        check_stats(logits, target.abs(), entropy=True)
        scale = random((len(target),), device=device)
        check_stats(logits, targets((len(target), 40), 30, device), entropy=True, scale=scale)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("classes", [5, 1000])
def test_no_target_reaches_out_of_bounds(kernel_device, dtype, classes):
    limits = torch.iinfo(dtype)
    target = torch.tensor(
        [classes, -1, limits.max, limits.min, 2], dtype=dtype, device=kernel_device
    )
    logits, weight = (
        random((5, classes), device=kernel_device),
        torch.ones(classes, device=kernel_device),
    )
    for options in ({}, {"weight": weight, "label_smoothing": 0.1}):
        losses = fusedops.cross_entropy(logits, target, reduction="none", **options)
        (gradient,) = torch.autograd.grad(losses.sum(), logits)
        assert losses[:4].isnan().all() and gradient[:4].isnan().all()
        assert losses[4].isfinite() and gradient[4].isfinite().all()
        assert fusedops.cross_entropy(logits, target, **options).isnan()
    for index in (target, target.expand(5, 5)):
        logprobs, lse, _ = fusedops.token_logprobs(logits, index)
        assert logprobs.isnan().equal(index != 2)
        torch.testing.assert_close(lse, logits.logsumexp(1), rtol=1e-6, atol=0)
        assert torch.autograd.grad(logprobs[index == 2].sum(), logits)[0].isfinite().all()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("classes", [2, 7, 21, 24, 104])
@pytest.mark.parametrize("thread_bytes", [0, 16])
def test_a_thread_takes_few_classes_whole(kernel_device, dtype, classes, thread_bytes):
    for shape in [(301, classes), (2, classes, 264)]:
        logits = random(shape, dtype, kernel_device)
        target = targets(shape[:1] + shape[2:], classes, kernel_device, ignored=0.2)
        with _plans.forced(strategy="packed", thread_bytes=thread_bytes):
            for options in [*LOSS_OPTIONS[:3], {"weight": True}]:
                check_loss(logits, target, **loss_options(options, classes, kernel_device))
                assert _plans.last()["strategy"] == "packed"
            last = confident(logits.movedim(1, -1), target)
            check_loss(last.movedim(-1, 1), target, reduction="none", dtype=torch.float32)
        with _plans.forced(strategy="staged", thread_bytes=thread_bytes):
            check_loss(logits, target, **loss_options(LOSS_OPTIONS[3], classes, kernel_device))
            check_stats(last, target.clamp(min=0), entropy=True)
            assert _plans.last()["strategy"] == "staged"


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("classes", [64, 1000, 9000])
def test_smoothing_loads_weights_in_packs(kernel_device, dtype, classes):
    logits = random((7, classes), dtype, kernel_device)
    target = targets((7,), classes, kernel_device, ignored=0.2)
    options = {"label_smoothing": 0.3, "scale": 0.7, "z_loss": 1e-2, "reduction": "none"}
    for weight_dtype in {dtype, torch.float32}:
        weight = torch.rand(classes + 1).to(kernel_device, weight_dtype)
        for plan in ({}, *PLANS[:5]):
            with _plans.forced(**plan):
                check_loss(logits, target, weight=weight[:-1], **options)
                assert _plans.last()["access"] == "scaled"
        with _plans.forced():
            check_loss(logits, target, weight=weight[1:], **options)
            assert _plans.last()["access"] == "general"


def test_few_classes_save_no_stats(kernel_device):
    """Whatever the plan, backward makes them again."""
    logits = random((50, 6), device=kernel_device)
    target = targets((50,), 6, kernel_device, ignored=0.2)
    loss = fusedops.cross_entropy(logits, target)
    held = sum(each.nbytes for each in loss.grad_fn.saved_tensors if each is not None)
    assert held < logits.nbytes + target.nbytes + 50
    for plan in ({}, {"strategy": "packed"}, {"strategy": "rows", "lanes": 4}):
        with _plans.forced(**plan):
            check_loss(logits, target, label_smoothing=0.1)


def test_many_tokens_and_many_dims(device):
    check_loss(random((5000, 3), device=device), targets((5000,), 3, device, ignored=0.2))
    logits = random((2, 3, 2, 2, 2, 2, 2, 2), torch.bfloat16, device)
    logits = relaid(logits, steps=[2] * 8, pads=[1] * 8)
    check_loss(logits, targets((2,) * 7, 3, device), scale=1.3)
    check_stats(logits, targets(logits.shape[:-1], 2, device), entropy=True)


def test_fp64_loss_from_16_bits(device):
    logits = random((4, 500), torch.float16, device)
    check_loss(logits, targets((4,), 500, device), dtype=torch.float64, softcap=9.0)


@settings(max_examples=60)
@given(data=st.data())
def test_any_layout(device, data):
    draw = data.draw
    classes = draw(st.sampled_from(SIZES))
    tokens = draw(shapes(max_dims=3, max_elements=min(12_000 // classes, 300)))
    dtype = draw(st.sampled_from(DTYPES))

    def awkward(values):
        return relaid(values, **draw(layouts(values.ndim)))

    def upstream_like(result):
        return awkward(torch.randn_like(result))

    if draw(st.booleans()):
        logits = awkward(random((*tokens[:1], classes, *tokens[1:]), dtype, device))
        options = loss_options(draw(st.sampled_from(LOSS_OPTIONS)), classes, device)
        options = {k: awkward(v) if k == "weight" else v for k, v in options.items()}
        target = targets(tokens, classes, device)
        target.view(-1)[1::4] = -100
        check_loss(logits, awkward(target), upstream_like=upstream_like, **options)
    else:
        index = awkward(targets((*tokens, *draw(st.sampled_from([(), (3,)]))), classes, device))
        scale = awkward(random(tokens, device=device)) if draw(st.booleans()) else None
        logits = awkward(random((*tokens, classes), dtype, device))
        check_stats(logits, index, scale=scale, entropy=True, upstream_like=upstream_like)
