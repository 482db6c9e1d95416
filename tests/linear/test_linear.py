"""linear_cross_entropy and linear_token_logprobs against float64: options, layouts and chunks."""

import itertools
import math
from unittest import mock

import pytest
import torch
from inputs import random, relaid
from linear_oracle import check_linear_loss, check_linear_stats, distance, head, room_for
from meters import counting_products
from oracle import DTYPES
from token_cases import LOSS_OPTIONS, PLANS, loss_options
from token_oracle import check_loss, loss_of, targets

import fusedops
from fusedops import _plans


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", LOSS_OPTIONS, ids=str)
def test_loss_options(device, dtype, options):
    operands = head((3, 15), 24, 203, dtype, device)
    target = targets((3, 15), 203, device, ignored=0.3)
    options = loss_options(options, 203, device, dtype)
    check_linear_loss(*operands, target, **options)
    for tokens, skip_ignored in [(13, False), (4, False), (9, True)]:
        limit = room_for(tokens, operands[1])
        check_linear_loss(
            *operands, target, max_workspace_bytes=limit, skip_ignored=skip_ignored, **options
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("picks", [(), (6,)])
def test_token_options(device, dtype, picks):
    operands = head((4, 10), 16, 130, dtype, device)
    index, limit = targets((4, 10, *picks), 130, device), room_for(12, operands[1])
    scale = (torch.rand(4, 10, device=device) + 0.5).requires_grad_()
    for options in ({}, {"scale": 0.7, "softcap": 3.0, "entropy": True}, {"scale": scale}):
        check_linear_stats(*operands, index, max_workspace_bytes=limit, **options)
    frozen = [each.detach() for each in operands]
    check_linear_stats(*frozen, index, max_workspace_bytes=limit, scale=scale, entropy=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "plan",
    [*PLANS, {"lanes": 32, "resident_tiles": 1}, {"lanes": 32, "resident_tiles": 2}],
    ids=lambda plan: "-".join(map(str, plan.values())),
)
def test_each_plan_of_the_fused_pass(kernel_device, dtype, plan):
    """With products that round nothing, so that the bounds on a loss from logits hold."""
    classes = 4099
    target = torch.tensor([0, 1500, classes - 4, classes - 1, -100], device=kernel_device)

    def fused(logits, target, **options):
        identity = torch.eye(len(logits), dtype=dtype, device=kernel_device)
        return fusedops.linear_cross_entropy(identity, logits.T, target, **options)

    with _plans.forced(**plan), mock.patch.object(fusedops, "cross_entropy", fused):
        for options in ({}, {"label_smoothing": 0.1, "softcap": 8.0}):
            logits = random((5, classes), dtype, kernel_device)
            check_loss(logits, target, reduction="sum", upstream_like=torch.ones_like, **options)


@pytest.mark.sanitize
@pytest.mark.products
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "classes"), [(8, 4099), (13, 30), (64, 256)])
def test_products_keep_within_their_matrices(kernel_device, dtype, hidden, classes):
    operands, target = (
        head((21,), hidden, classes, dtype, kernel_device),
        targets((21,), classes, kernel_device),
    )
    for reduction, tokens in (("mean", 21), ("none", 2)):
        limit = room_for(tokens, operands[1])
        check_linear_loss(*operands, target, reduction=reduction, max_workspace_bytes=limit)


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        {"pads": [0, 3, 0]},
        {"steps": [1, 1, 2], "offset": 1},
        {"order": [2, 0, 1]},
        {"order": [1, 0, 2]},
    ],
    ids=str,
)
def test_strided_operands(device, layout, skip_ignored):
    input, weight, bias = head((3, 7), 13, 50, torch.bfloat16, device)
    target = relaid(targets((3, 7), 50, device, ignored=0.3), order=[1, 0])
    options = {"max_workspace_bytes": room_for(8, weight), "skip_ignored": skip_ignored}
    for of_weight in ({"order": [1, 0]}, {"steps": [1, 2]}, {"pads": [0, 3], "offset": 1}):
        operands = (
            relaid(input, **layout),
            relaid(weight, **of_weight),
            relaid(bias, steps=[3], offset=1),
        )
        for reduction in ("mean", "none"):
            check_linear_loss(*operands, target, reduction=reduction, **options)


@pytest.mark.parametrize(
    ("tokens", "hidden", "classes"),
    [((), 5, 9), ((1,), 1, 2), ((6,), 0, 4), ((0, 3), 4, 5), ((2,) * 7, 3, 4)],
)
def test_degenerate_shapes(device, tokens, hidden, classes):
    operands, target = (
        head(tokens, hidden, classes, device=device),
        targets(tokens, classes, device),
    )
    for reduction in ("sum", "none"):
        check_linear_loss(*operands, target, reduction=reduction)
    check_linear_stats(*operands, target, entropy=True)


@pytest.mark.parametrize("chunks", [4, 6, 7, 1000])
def test_the_weights_gradient_is_as_accurate_in_any_number_of_chunks(real_device, chunks):
    tokens = 6720 if chunks < 1000 else 2000
    hidden = 30  # which the fused head, with its own chunks, does not take
    operands = head((tokens,), hidden, 64, torch.bfloat16, real_device, bias=False)
    limit = math.ceil(tokens / chunks * 1.1) * 256 if chunks < 1000 else 2 * 256 + 20
    with counting_products() as products:
        check_linear_loss(*operands, targets((tokens,), 64, real_device), max_workspace_bytes=limit)
    assert abs(len(products) / 3 - chunks) <= chunks // 4


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_fp16_gradients_wait_for_the_loss_scale(real_device, reduction):
    """Until then the mean's are too small for fp16, and the sum's too large."""
    input, weight, _ = head((8192,), 16, 512, torch.float16, real_device)
    target, loss_scale = targets((8192,), 512, real_device), 65_536.0
    if reduction == "sum":
        input, weight = (
            (input.detach() + 30).requires_grad_(),
            (weight.detach() / 100).requires_grad_(),
        )
        target, loss_scale = target * 0, 2.0**-10
    loss = fusedops.linear_cross_entropy(
        input, weight, target, reduction=reduction, dtype=torch.float32
    )
    gradients = torch.autograd.grad(loss * loss_scale, (input, weight))
    leaves = [each.detach().double().requires_grad_() for each in (input, weight)]
    exact = loss_of(leaves[0] @ leaves[1].T, target, reduction=reduction)
    for got, wanted in zip(gradients, torch.autograd.grad(exact * loss_scale, leaves), strict=True):
        assert (
            distance(got, wanted) < (1e-3 if wanted.abs().mean() > 1e-4 else 2e-2) * wanted.norm()
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_second_backward(device, dtype):
    input, weight, bias = operands = head((9,), 8, 40, dtype, device)
    loss = fusedops.linear_cross_entropy(input, weight, targets((9,), 40, device), linear_bias=bias)
    first = torch.autograd.grad(loss, operands, torch.full_like(loss, 2), retain_graph=True)
    kept = [each.clone() for each in first]
    second = torch.autograd.grad(loss, operands, torch.full_like(loss, 3))
    for a, b, copy in zip(first, second, kept, strict=True):
        assert torch.equal(a, copy)
        assert distance(b, 1.5 * a.double()) < 4 * torch.finfo(dtype).eps * b.double().norm()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("product_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast(device, product_dtype, input_dtype):
    input, weight, bias = head((40,), 16, 70, device=device)
    input, target = input.detach().to(input_dtype).requires_grad_(), targets((40,), 70, device)
    options = {"product_dtype": product_dtype, "max_workspace_bytes": room_for(8, weight)}
    with torch.autocast(device, product_dtype):
        for own_bias, reduction in itertools.product((None, bias), ("mean", "none")):
            loss, *_ = check_linear_loss(
                input, weight, own_bias, target, reduction=reduction, **options
            )
            assert loss.dtype == torch.float32
        check_linear_stats(input, weight, None, target, **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("needs", list(itertools.product((False, True), repeat=3)), ids=str)
def test_frozen_operands_cost_no_product(device, reduction, needs):
    operands = [
        each.requires_grad_(need)
        for each, need in zip(head((6,), 8, 30, device=device), needs, strict=True)
    ]
    target = targets((6,), 30, device)
    with counting_products() as products:
        check_linear_loss(*operands, target, reduction=reduction)
    assert len(products) == 1 + sum(needs[:2]) + (reduction == "none" and any(needs))
    with counting_products() as products, torch.no_grad():
        fusedops.linear_cross_entropy(*operands[:2], target, reduction=reduction)
    assert len(products) == 1


def test_skipped_tokens_join_no_product(device):
    target = torch.tensor([3, -100, -100, 0, -100], device=device)
    with counting_products() as products:
        check_linear_loss(*head((5,), 8, 30, device=device), target, skip_ignored=True)
    assert products == [(2, 8), (2, 30), (30, 2)]


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_ignored_token_may_hold_anything(device, reduction, skip_ignored):
    input, weight, bias = head((4,), 8, 30, device=device)
    target = torch.tensor([3, -100, -100, 0], device=device)
    options = {
        "reduction": reduction,
        "skip_ignored": skip_ignored,
        "upstream_like": torch.ones_like,
    }
    clean = check_linear_loss(input, weight, bias, target, **options)
    input.detach()[1], input.detach()[2] = math.nan, -math.inf
    del options["upstream_like"]
    loss = fusedops.linear_cross_entropy(input, weight, target, linear_bias=bias, **options)
    assert all(
        map(torch.equal, clean, [loss, *torch.autograd.grad(loss.sum(), (input, weight, bias))])
    )


@pytest.mark.parametrize("classes", [32, 70])  # on a GPU, the second's last few are padded
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none", "softcap": 3.0, "label_smoothing": 0.1}], ids=str
)
def test_so_it_may_with_a_frozen_weight(device, classes, options):
    input, weight, bias = head((4,), 8, classes, device=device)
    target = torch.tensor([3, -100, -100, 0], device=device)

    def results():
        loss = fusedops.linear_cross_entropy(
            input, weight.detach(), target, linear_bias=bias, **options
        )
        return loss, *torch.autograd.grad(loss.sum(), (input, bias))

    clean = results()
    input.detach()[1], input.detach()[2] = math.nan, -math.inf
    assert all(map(torch.equal, clean, results())) and clean[1][0].all()


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_all_tokens_ignored(device, dtype, skip_ignored):
    input, weight, bias = operands = head((4,), 8, 30, dtype, device)
    target = torch.full((4,), 7, device=device)
    loss = fusedops.linear_cross_entropy(
        input, weight, target, linear_bias=bias, ignore_index=7, skip_ignored=skip_ignored
    )
    assert loss.isnan()
    for _ in range(2):
        assert all(
            each.eq(0).all() for each in torch.autograd.grad(loss, operands, retain_graph=True)
        )


def test_a_bias_of_minus_infinity_removes_classes(device):
    input, weight, bias = head((9,), 8, 60, device=device)
    bias.detach()[40:] = -math.inf
    target = targets((9,), 40, device)
    check_linear_loss(input, weight, bias, target, softcap=5.0)
    check_linear_stats(input, weight, bias, target, entropy=True, scale=random((9,), device=device))
