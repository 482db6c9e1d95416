"""linear_divergence, and linear_cross_entropy against probabilities, against float64."""

import math

import pytest
import torch
from inputs import relaid
from meters import counting_products, peak_bytes
from oracle import DTYPES
from soft_oracle import BETAS, check_linear, model
from torch.utils.flop_counter import FlopCounterMode

import fusedops

pytestmark = pytest.mark.products
BF16 = torch.bfloat16
DETAILS = ("argmax", "mean_logit", "log_sum_sq_probs", "entropy")
# Of the loss, and of the gradients.
BOUNDS = {
    torch.float64: (1e-12, 1e-12),
    torch.float32: (1e-5, 2e-5),
    torch.float16: (2e-5, 1.5e-3),
    BF16: (2e-5, 8e-3),
}
BAND = 256


def models(tokens, classes, dtype, device, hidden=(24, 40)):
    student, teacher = (
        model(tokens, hidden[0], classes, dtype, device),
        model(tokens, hidden[1], classes, dtype, device, False),
    )
    return [*student[:2], *teacher[:2]], {"linear_bias": student[2], "teacher_bias": teacher[2]}


def check_divergence(operands, limit=None, **options):
    ours = {"max_workspace_bytes": limit, "skip_masked": options.pop("skip_masked", False)}
    return check_linear("linear_divergence", operands, *BOUNDS[operands[0].dtype], ours, **options)


def check_cross_entropy(operands, limit=None, **options):
    dtype = operands[0].dtype
    ours = {"max_workspace_bytes": limit, "dtype": torch.promote_types(dtype, torch.float32)}
    return check_linear("linear_cross_entropy", operands, *BOUNDS[dtype], ours, **options)


def some_mask(shape, device):
    return torch.rand(shape, device=device) < 0.6


def targets(shape, dtype, device):
    return torch.randn(shape).softmax(-1).to(device, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("beta", "reduction"), [(0.0, "mean"), (0.3, "none"), (1.0, "sum")])
def test_in_several_chunks(device, dtype, beta, reduction):
    operands, biases = models((3, 11), 203, dtype, device)
    options = {"beta": beta, "reduction": reduction, "temperature": 0.8, **biases}
    check_divergence(operands, 40_000, **options)
    check_divergence(operands, 40_000, mask=some_mask((3, 11), device), details=DETAILS, **options)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.5, "teacher_scale": 0.5},
        {"scale": -1.5, "teacher_softcap": 3.0},
        {"scale": 2.0, "softcap": 5.0, "teacher_scale": 0.5, "teacher_softcap": 2.0},
    ],
    ids=str,
)
def test_scales_and_caps_come_before_the_temperature(device, beta, options):
    operands, _ = models(9, 150, torch.float32, device)
    check_divergence(operands, beta=beta, temperature=2.0, details=DETAILS, **options)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("frozen", [[0], [1], [0, 1], [0, 1, 2]], ids=str)
def test_frozen_operands(device, dtype, frozen):
    operands, biases = models(20, 130, dtype, device)
    for place in frozen:
        [*operands[:2], biases["linear_bias"]][place].requires_grad_(False)
    check_divergence(operands, **biases)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("skips", [False, True])
def test_a_masked_token_may_hold_anything(device, dtype, skips):
    operands, _ = models((2, 9), 131, dtype, device)
    mask = some_mask((2, 9), device)
    for states in operands[::2]:
        states.detach()[~mask] = math.nan
    _, found = check_divergence(operands, mask=mask, skip_masked=skips)
    assert not found[0][~mask].any()


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_token_counts(device, dtype, tokens):
    operands, biases = models(tokens, 70, dtype, device)
    mask = torch.zeros(tokens, dtype=torch.bool, device=device)
    loss = fusedops.linear_divergence(*operands, mask=mask, **biases)
    gradients = torch.autograd.grad(loss, [*operands[:2], biases["linear_bias"]])
    assert loss.isnan() and not any(each.any() for each in gradients)
    assert fusedops.linear_divergence(*operands, mask=mask, reduction="sum") == 0


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_student_near_its_teacher(device, beta, dtype):
    """Logits of 16 bits would be off by far more than the two differ."""
    input, weight, bias = model(30, 32, 400, dtype, device)
    bias = (1e-3 * bias.detach()).requires_grad_()
    operands = [input, weight, input.detach(), weight.detach()]
    check_linear(
        "linear_divergence", operands, 2e-3, 8e-3, linear_bias=bias, beta=beta, reduction="none"
    )


def test_classes_that_a_bias_rules_out(device):
    operands, biases = models(12, 200, BF16, device)
    biases["teacher_bias"][:150] = biases["linear_bias"].detach()[:100] = -math.inf
    check_divergence(operands, **biases)
    check_divergence(operands, beta=0.5, **biases)


def test_strided_operands_and_a_teacher_of_another_dtype(device):
    (input, weight, _), teacher = (
        model((4, 5), 16, 90, device=device),
        model((4, 5), 8, 96, BF16, device, False),
    )
    operands = [
        relaid(input, order=(1, 0, 2)),
        relaid(weight, order=(1, 0)),
        relaid(teacher[0], pads=(0, 3, 1)),
        teacher[1][:90],
    ]
    check_divergence(operands, 9000, mask=some_mask((5, 4), device).T, reduction="none")


def test_a_second_backward_makes_the_gradients_again(device):
    operands, _ = models(10, 100, torch.float32, device)
    loss = fusedops.linear_divergence(*operands, beta=0.5)
    first = torch.autograd.grad(loss, operands[:2], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, operands[:2]), first)


@pytest.mark.parametrize(("reduction", "products"), [("mean", 4), ("sum", 4), ("none", 6)])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_number_of_products(device, reduction, products, dtype):
    operands, _ = models(10, 128, dtype, device)
    with counting_products() as seen:
        fusedops.linear_divergence(*operands, reduction=reduction).sum().backward()
    assert len(seen) == products


def test_masked_tokens_are_skipped(real_device):
    operands, _ = models(30, 128, torch.float32, real_device)
    mask = torch.arange(30, device=real_device) % 3 == 0
    with counting_products() as seen, FlopCounterMode(display=False) as counter:
        fusedops.linear_divergence(
            *operands, mask=mask, skip_masked=real_device == "cuda"
        ).backward()
    assert seen == [(10, 40), (10, 24), (10, 128), (128, 10)]
    assert counter.get_total_flops() == 2 * 10 * 128 * (40 + 3 * 24)


def test_too_little_workspace(real_device):
    operands, _ = models(3, 1000, torch.float32, real_device)
    with pytest.raises(ValueError, match="max_workspace_bytes is 5000: expected at least 8"):
        fusedops.linear_divergence(*operands, max_workspace_bytes=5000)


def room_for(bands, stored, classes, models=2):
    return int(
        BAND
        * (
            (bands + 0.6) * (2.3 * (classes + 64) + 500)
            + stored * models * (4 * (classes + 32) + 100)
        )
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("classes", [128, 333])
@pytest.mark.parametrize(("beta", "reduction"), [(0.0, "mean"), (0.3, "none"), (1.0, "sum")])
@pytest.mark.parametrize("kept", [None, 0.03, 0.6])
def test_the_fused_head(head_device, classes, beta, reduction, kept):
    """Three chunks or so, of more bands than it stores logits for."""
    operands, biases = models(1100, classes, BF16, head_device)
    mask = None if kept is None else torch.rand(1100, device=head_device) < kept
    details = DETAILS if reduction == "none" else ()
    with counting_products() as seen:
        check_divergence(
            operands,
            room_for(2, 1, classes),
            beta=beta,
            reduction=reduction,
            mask=mask,
            details=details,
            **biases,
        )
    assert seen[:4] == [(seen[0][0], 40), (seen[0][0], 24)] * 2 and seen[0][0] <= 2 * BAND


def test_the_fused_head_in_many_chunks(head_device):
    operands, _ = models(8 * BAND + 7, 200, BF16, head_device)
    check_divergence(operands, room_for(1, 1, 200))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [None, "target", "scale", "weight", "token_weight"])
def test_probabilities(device, dtype, reduction, trained):
    *operands, bias = model((3, 7), 16, 139, dtype, device)
    target = targets((3, 8, 139), torch.promote_types(dtype, torch.float32), device)[:, 1:]
    options = {
        "weight": torch.rand(139, dtype=target.dtype, device=device),
        "token_weight": torch.rand(7, 3, dtype=target.dtype, device=device).T,
        "scale": torch.tensor(0.7, dtype=target.dtype, device=device),
    }
    if trained:
        {"target": target, **options}[trained].requires_grad_()
    numbers = {"label_smoothing": 0.1, "softcap": 6.0, "z_loss": 0.01}
    check_cross_entropy(
        [*operands, target],
        12_000,
        linear_bias=bias,
        reduction=reduction,
        details=DETAILS,
        **numbers,
        **options,
    )


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
def test_probabilities_take_three_products(device, dtype):
    operands = [*model(40, 16, 128, dtype, device)[:2], targets((40, 128), dtype, device)]
    with counting_products() as seen:
        check_cross_entropy(operands)
    assert len(seen) == 3
    check_linear("linear_cross_entropy", operands, 2e-2, 2e-2)  # whose logits may be rounded


@pytest.mark.sanitize
@pytest.mark.parametrize("trained", [False, True])
def test_probabilities_on_the_fused_head(head_device, trained):
    *operands, bias = model((3, 300), 24, 333, BF16, head_device)
    target = targets((3, 301, 333), BF16, head_device)[:, 1:].requires_grad_(trained)
    with counting_products() as seen:
        check_cross_entropy([*operands, target], room_for(2, 1, 333, 1), linear_bias=bias)
    assert seen[0] in [(BAND, 24), (2 * BAND, 24)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["linear_divergence", "linear_cross_entropy"])
def test_within_the_workspace(dtype, name):
    tokens, classes, limit = 4000, 50257, 256 << 20
    operands, _ = models(tokens, classes, dtype, "cuda", (64, 128))
    if name == "linear_cross_entropy":
        operands[2:] = [torch.full((tokens, classes), 1 / classes, dtype=BF16, device="cuda")]
    used = peak_bytes(
        lambda: getattr(fusedops, name)(*operands, max_workspace_bytes=limit).backward()
    )
    assert used < limit + 2 * (operands[0].nbytes + operands[1].nbytes) + (4 << 20)


@pytest.mark.gpu
@pytest.mark.parametrize("beta", BETAS)
def test_a_real_vocabulary(beta):
    operands, _ = models(700, 50257, BF16, "cuda", (200, 328))
    check_divergence(operands, 200 << 20, beta=beta, mask=some_mask(700, "cuda"))
