"""ignore_index, details, token_weight, mask and a learned scale, on logits."""

import math

import pytest
import torch
from inputs import random
from option_oracle import DETAILS, LOSS_DETAILS, check_options
from token_cases import LOSS_OPTIONS, PLANS, loss_options
from token_oracle import targets

import fusedops
from fusedops import _plans

DTYPES = [torch.bfloat16, torch.float32, torch.float64]
# Staged, across a few classes, aligned rows, and rows with a head and a tail.
SHAPES = [(40, 5), (6, 512), (5, 1031)]
each_plan = pytest.mark.parametrize(
    "plan", PLANS, ids=lambda plan: "-".join(map(str, plan.values()))
)


def spoiled(values, where):
    """NaN in the rows that must not matter."""
    where = where.view(*where.shape, *[1] * (values.ndim - where.ndim))
    return values.detach().masked_fill(where, math.nan).requires_grad_()


def mask_for(shape, target):
    """It keeps each target."""
    mask = torch.rand(shape).to(target.device) < 0.6
    return mask.scatter(1, target.clamp(min=0).unsqueeze(1), True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("picks", [(), (4,), (50,)])
def test_ignored_tokens_and_padding(device, dtype, picks):
    for (tokens, classes), ignored in zip(SHAPES, [-100, 0, 2**40], strict=True):
        index = torch.randint(classes, (tokens, *picks))
        index = index.masked_fill(torch.rand(index.shape) < 0.3, ignored).to(device)
        index[1] = ignored
        is_ignored = index.view(tokens, -1)[:, 0] == ignored
        logits = spoiled(random((tokens, classes), dtype, device), is_ignored)
        scale = random((tokens,), torch.float32, device) if classes == 512 else 0.7
        options = {"ignore_index": ignored, "scale": scale, "entropy": True}
        results, _, gradients = check_options(
            "token_logprobs",
            logits,
            index,
            **options,
            gradient_tolerance=1e-4 if classes == 512 else None,
        )
        assert not any(each[is_ignored].any() for each in [*results, *gradients.values()])
        assert not results[0][index == ignored].any()


def test_padding_takes_no_upstream_gradient(device):
    logits, index = random((2, 9), torch.float32, device), torch.tensor([[3, -1, 4], [-1, 2, 2]])
    stats = fusedops.token_logprobs(logits, index.to(device), ignore_index=-1)
    upstream = torch.tensor([[1, math.nan, 1], [math.nan] * 3], device=device)
    (gradient,) = torch.autograd.grad(stats.logprobs, logits, upstream)
    (wanted,) = torch.autograd.grad(logits.log_softmax(1)[0, 3:5].sum(), logits)
    torch.testing.assert_close(gradient, wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{}, {"scale": 1.3, "entropy": True}, {"scale": -0.5, "softcap": 9.0}]
)
def test_details(device, dtype, options):
    for tokens, classes in SHAPES:
        logits, index = (
            random((tokens, classes), dtype, device),
            targets((tokens,), classes, device, 0.2),
        )
        index[0] = logits[0].argmax()
        logits = spoiled(logits, index == -100)
        check_options(
            "token_logprobs", logits, index, ignore_index=-100, details=DETAILS, **options
        )


@pytest.mark.parametrize("name", DETAILS)
def test_each_detail_alone(device, name):
    logits = random((2, 3, 700), torch.float32, device).transpose(0, 1)
    for picks in [(), (0,), (3,)]:
        check_options(
            "token_logprobs", logits, targets((3, 2, *picks), 700, device), details=[name]
        )


def equal_bests(classes, dtype, device):
    """Rows whose best logit comes first at the head, within, at the tail and at the target."""
    firsts = torch.tensor([0, 1, 9, classes // 2, classes - 2, classes - 1, 700, 700])
    logits = torch.randn(len(firsts), classes).clamp(max=3)
    is_best = (torch.rand(logits.shape) < 0.1) & (torch.arange(classes) > firsts[:, None])
    logits = logits.masked_fill(is_best.scatter(1, firsts[:, None], True), 4)
    logits[-1, 701] = 4
    return logits.to(device, dtype), torch.tensor([5, 0, 0, 3, 0, 0, 700, 701], device=device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_argmax_is_the_first_of_equals(device, dtype):
    logits, index = equal_bests(1031, dtype, device)
    for each in (logits, logits.T.contiguous().T):
        check_options("token_logprobs", each, index, details=DETAILS)


@pytest.mark.sanitize
@each_plan
def test_each_plan_of_details_and_masks(kernel_device, plan):
    with _plans.forced(**plan):
        for dtype in DTYPES:
            logits, index = equal_bests(2051, dtype, kernel_device)
            check_options("token_logprobs", logits, index, details=DETAILS)
            logits = logits[:3, :2048].contiguous().requires_grad_()
            options = {"mask": mask_for((3, 2048), index[:3]), "label_smoothing": 0.2}
            for weighs in (False, True):
                own = (
                    loss_options({**options, "weight": True}, 2048, kernel_device)
                    if weighs
                    else options
                )
                check_options(
                    "cross_entropy",
                    logits,
                    index[:3],
                    **own,
                    dtype=torch.promote_types(dtype, torch.float32),
                )


def test_details_of_special_rows(device):
    inf, nan = math.inf, math.nan
    rows = [
        [-inf] * 3,
        [0, -inf, 0],
        [0, inf, inf],
        [-1e30, -1e30, -2e30],
        [0, 200, 0],
        [1, nan, 2],
    ]
    for target in range(3):
        index = torch.full((len(rows),), target, device=device)
        _, found = fusedops.token_logprobs(
            torch.tensor(rows, device=device), index, details=DETAILS
        )
        assert found["argmax"].tolist()[:-1] == [0, 0, 1, 0, 1] and 0 <= found["argmax"][-1] < 3
        wanted = {
            "mean_logit": [-inf, -inf, inf, -4e30 / 3, 200 / 3, nan],
            "log_sum_sq_probs": [nan, -math.log(2), nan, -math.log(2), 0, nan],
        }
        for name, values in wanted.items():
            torch.testing.assert_close(found[name].cpu(), torch.tensor(values), equal_nan=True)


def test_argmax_past_what_fp32_counts(real_device):
    """Through partial states, whose fields are fp32."""
    classes = 2**24 + 8
    bias = torch.zeros(classes, device=real_device)
    bias[classes - 3] = 1
    input, index = bias.new_zeros(1, 0), torch.zeros(1, dtype=torch.int64, device=real_device)
    _, found = fusedops.linear_token_logprobs(
        input, bias.new_zeros(classes, 0), index, linear_bias=bias, details=("argmax",)
    )
    assert found["argmax"].item() == classes - 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", LOSS_OPTIONS)
def test_token_weights_and_a_learned_scale(device, dtype, options):
    working = torch.promote_types(dtype, torch.float32)
    for tokens, classes in SHAPES:
        target = targets((tokens,), classes, device, 0.2)
        own = loss_options(options, classes, device, working) | {"dtype": working}
        own["token_weight"] = spoiled(random((tokens,), working, device) + 1, target == -100)
        if classes == 512:
            own["scale"] = torch.full(
                (1, 1), own.get("scale", 1.5), dtype=working, device=device
            ).requires_grad_()
        logits = spoiled(random((tokens, classes), dtype, device), target == -100)
        check_options("cross_entropy", logits, target, **own)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", LOSS_OPTIONS)
def test_masks(device, dtype, options):
    working = torch.promote_types(dtype, torch.float32)
    for shape in [*SHAPES, (2, 19, 40)]:
        target = targets((shape[0], *shape[2:]), shape[1], device, 0.2)
        mask = mask_for(shape, target)
        logits = spoiled(random(shape, dtype, device), ~mask)
        own = loss_options(options, shape[1], device, working) | {"dtype": working}
        _, _, gradients = check_options("cross_entropy", logits, target, mask=mask, **own)
        assert not gradients[0][~mask].any()


@pytest.mark.parametrize("shape", [(), (64,), (1, 64), (4, 1)])
def test_masks_broadcast(device, shape):
    mask = (torch.arange(math.prod(shape)) % 8 < 5).view(shape).to(device)
    logits, target = random((4, 64), torch.float32, device), targets((4,), 5, device)
    scale = torch.tensor(2.0, device=device, requires_grad=True)
    check_options("cross_entropy", logits, target, mask=mask, label_smoothing=0.1, scale=scale)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_masked_out_target(device, smoothing):
    logits, target = random((3, 64), torch.float32, device), torch.tensor([1, 2, 3], device=device)
    mask = torch.arange(64, device=device) != 2
    options = {"mask": mask, "label_smoothing": smoothing, "reduction": "none"}
    (losses,), _, gradients = check_options("cross_entropy", logits, target, **options)
    assert losses[1] == math.inf and not gradients[0][:, 2].any()
    nothing = fusedops.cross_entropy(logits, target, mask=torch.zeros_like(mask))
    assert nothing.isnan() and not torch.autograd.grad(nothing, logits)[0].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("picks", "classes"), [(32, 7), (33, 7), (700, 300), (3000, 2)])
def test_many_indices_with_duplicates(device, dtype, picks, classes):
    logits, index = random((3, classes), dtype, device), targets((3, picks), classes, device)
    index[0, 1:] = index[0, 1:].masked_fill(
        index[0, 1:] == index[0, 0], (index[0, 0] + 1) % classes
    )
    scale = torch.full((3,), 0.9, device=device, requires_grad=dtype != torch.float64)
    check_options("token_logprobs", logits, index.int(), scale=scale)


def test_duplicates_are_summed_accurately(device):
    logits = torch.tensor([[0.0, -60.0]], device=device, requires_grad=True)
    index = torch.ones(1, 20_000, dtype=torch.int64, device=device)
    logprobs = fusedops.token_logprobs(logits, index).logprobs
    (gradient,) = torch.autograd.grad(logprobs, logits, torch.full_like(logprobs, 0.1))
    torch.testing.assert_close(gradient.cpu(), torch.tensor([[-2000.0, 2000.0]]), rtol=3e-7, atol=0)


def test_probabilities_take_the_options(real_device):
    logits, target = random((4, 6), torch.float64, real_device), targets((4,), 6, real_device)
    options = loss_options({"weight": True, "label_smoothing": 0.2}, 6, real_device, logits.dtype)
    options |= {"token_weight": random((4,), logits.dtype, real_device), "reduction": "sum"}
    options["scale"] = random((1,), logits.dtype, real_device)

    def softly(function):
        def call(*args, **options):
            return function(
                *args[:-1], torch.nn.functional.one_hot(args[-1], 6).double(), **options
            )

        return call

    mask, function = mask_for((4, 6), target), softly(fusedops.cross_entropy)
    check_options(
        "cross_entropy", spoiled(logits, ~mask), target, function=function, mask=mask, **options
    )
    weight, function = (
        random((6, 6), logits.dtype, real_device),
        softly(fusedops.linear_cross_entropy),
    )
    check_options(
        "linear_cross_entropy",
        logits,
        weight,
        target,
        function=function,
        details=LOSS_DETAILS,
        **options,
    )
