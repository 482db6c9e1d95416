"""divergence on every back end, against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import layouts, random, relaid, shapes
from oracle import DTYPES
from soft_oracle import BETAS, check_divergence

import fusedops
from fusedops import _plans

every_beta = pytest.mark.parametrize("beta", BETAS)
BF16 = torch.bfloat16


def pair(shape, device, dtype=torch.float32, teacher_dtype=None):
    return random(shape, dtype, device), random(shape, teacher_dtype or dtype, device, grad=False)


@pytest.mark.sanitize
@every_beta
@pytest.mark.parametrize(
    "dtypes",
    [*zip(DTYPES, DTYPES, strict=True), (BF16, torch.float32), (torch.float32, torch.float16)],
    ids=str,
)
def test_values_and_gradients(device, beta, dtypes):
    for shape, reduction in [((37, 5), "sum"), ((2, 3, 1003), "none"), ((3, 2048), "mean")]:
        result, _ = check_divergence(
            *pair(shape, device, *dtypes), beta=beta, temperature=1.7, reduction=reduction
        )
        assert result.dtype == (torch.float64 if torch.float64 in dtypes else torch.float32)


@pytest.mark.sanitize
@every_beta
@pytest.mark.parametrize(
    "plan",
    [
        {"lanes": 8},
        {"lanes": 64, "access": "scaled"},
        {"lanes": 32, "threads": 32, "splits": 3},
        {"lanes": 32, "splits": 2, "access": "general"},
        {"lanes": 32, "threads": 64, "splits": 2, "join": "grid"},
        {"strategy": "columns", "lanes": 4},
        {"strategy": "columns", "lanes": 2, "splits": 2},
    ],
    ids=str,
)
def test_every_team(kernel_device, beta, plan):
    """The rows are long enough for a thread's ring to go round, and start anywhere."""
    mask = torch.tensor([True, False, True, True, True], device=kernel_device)
    for dtype in (BF16, torch.float32):
        with _plans.forced(**plan):
            check_divergence(*pair((5, 4607), kernel_device, dtype), beta=beta, mask=mask)
            assert _plans.last()["lanes"] == plan["lanes"]


@pytest.mark.sanitize
@every_beta
@pytest.mark.parametrize("classes", [3, 15, 32])
def test_a_thread_takes_few_classes_whole(kernel_device, beta, classes):
    for dtypes in [(BF16, torch.float32), (torch.float32, torch.float16)]:
        rows = pair((301, classes), kernel_device, *dtypes)
        columns = [each.mT for each in pair((2, classes, 133), kernel_device, *dtypes)]
        for logits, teacher in (rows, columns):
            with torch.no_grad():
                logits[..., ::7, 1] += 20
                teacher[..., ::14, 1] += 20
            with _plans.forced(strategy="packed"):
                for reduction in ("mean", "none"):
                    check_divergence(
                        logits, teacher, 128, beta=beta, temperature=1.3, reduction=reduction
                    )
                assert _plans.last()["strategy"] == "packed"


@settings(max_examples=25)
@given(data=st.data())
def test_any_layout(device, data):
    shape = data.draw(shapes(max_elements=6000).filter(len))
    dtypes = [data.draw(st.sampled_from(DTYPES)) for _ in range(2)]
    logits, teacher = [
        relaid(each, **data.draw(layouts(len(shape)))) for each in pair(shape, device, *dtypes)
    ]
    mask = (torch.rand(shape[:-1]) < 0.7).to(device) if data.draw(st.booleans()) else None
    reduction = data.draw(st.sampled_from(["none", "sum"]))
    check_divergence(
        logits, teacher, 64, beta=data.draw(st.sampled_from(BETAS)), mask=mask, reduction=reduction
    )


@pytest.mark.parametrize("beta", [*BETAS, 0.01, 0.999])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("distance", [1e-1, 1e-3, 1e-4])
def test_a_student_near_its_teacher(device, beta, temperature, distance):
    teacher = random((4, 3000), device=device, grad=False) + 20
    logits = (teacher + distance * torch.randn_like(teacher) + 1).requires_grad_()
    # The softmaxes' sums have their roundings, which move every gap alike. Either KL finds the
    # sums' ratio from the gaps instead.
    roundings = 64 + (1 if beta in (0, 1) else 4) / distance
    losses, _ = check_divergence(
        logits, teacher, roundings, beta=beta, temperature=temperature, reduction="none"
    )
    assert (losses > 0).all()


@every_beta
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_student_that_is_its_teacher(device, beta, dtype):
    logits = random((3, 700), dtype, device)
    loss = fusedops.divergence(logits, logits.detach(), beta=beta, temperature=0.3)
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


@every_beta
@pytest.mark.parametrize("agrees", [True, False])
@pytest.mark.parametrize("classes", [5, 900])
def test_confident_models(device, beta, agrees, classes):
    logits, teacher = torch.randn(2, 6, classes, device=device)
    teacher[:, 3] += 22
    logits[:, 3 if agrees else 1] += 20
    check_divergence(logits.requires_grad_(), teacher, 128, beta=beta, reduction="none")


@every_beta
@pytest.mark.parametrize("temperature", [0.02, 1e-6, 300.0])
def test_an_extreme_temperature(device, beta, temperature):
    logits, teacher = pair((8, 500), device, BF16)
    check_divergence(logits, teacher, 256, beta=beta, temperature=temperature, reduction="none")


@every_beta
@pytest.mark.parametrize("absent", [-math.inf, -1e9, torch.finfo(BF16).min])
@pytest.mark.parametrize("classes", [7, 2500])
def test_absent_classes(device, beta, absent, classes):
    """Both lack most classes, and the model that the divergence is from lacks one more."""
    logits, teacher = [each.detach() for each in pair((3, classes), device)]
    logits[:, : classes * 2 // 3] = teacher[:, : classes * 2 // 3] = absent
    (logits if beta == 1 else teacher)[:, -1] = absent
    if 0 < beta < 1:
        logits[:, -2] = absent
    losses, found = check_divergence(logits.requires_grad_(), teacher, beta=beta, reduction="none")
    assert losses.isfinite().all() and not found["logits"][:, 0].any()


@pytest.mark.parametrize("beta", [0.0, 1.0])
@pytest.mark.parametrize("lacking", [slice(1), slice(1, None)], ids=["one", "all but one"])
def test_a_class_that_only_the_other_model_lacks(device, beta, lacking):
    logits, teacher = [each.detach() for each in pair((2, 2500), device)]
    (teacher if beta else logits)[0, lacking] = -math.inf
    losses = fusedops.divergence(logits.requires_grad_(), teacher, beta=beta, reduction="none")
    assert losses[0] == math.inf and losses[1].isfinite()
    if beta == 0:
        (gradient,) = torch.autograd.grad(losses.sum(), logits)
        torch.testing.assert_close(gradient, logits.softmax(1) - teacher.softmax(1))


@every_beta
@pytest.mark.parametrize("model", [0, 1])
@pytest.mark.parametrize("classes", [6, 300])
def test_a_softmax_that_is_undefined(device, beta, model, classes):
    both = torch.randn(2, 4, classes, device=device)
    both[model, 0], both[model, 1, 2], both[model, 2, 2] = -math.inf, math.inf, math.nan
    losses = fusedops.divergence(*both, beta=beta, reduction="none")
    assert losses.isnan().tolist() == [True, True, True, False]


@every_beta
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("classes", [6, 300, 9000])
def test_a_masked_token_may_hold_anything(device, beta, reduction, classes):
    logits, teacher = [each.detach() for each in pair((2, 5, classes), device)]
    mask = torch.rand(2, 5, device=device) < 0.5
    logits[~mask], teacher[~mask] = math.nan, math.inf
    _, found = check_divergence(
        logits.requires_grad_(), teacher, beta=beta, mask=mask, reduction=reduction
    )
    assert not found["logits"][~mask].any()


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_token_counts(device, tokens):
    logits, teacher = pair((tokens, 200), device)
    mask = torch.zeros(tokens, dtype=torch.bool, device=device)
    loss = fusedops.divergence(logits, teacher, mask=mask)
    assert loss.isnan() and not torch.autograd.grad(loss, logits)[0].any()
    assert fusedops.divergence(logits, teacher, mask=mask, reduction="sum") == 0


@pytest.mark.parametrize("dtype", [BF16, torch.float64], ids=str)
def test_the_results_dtype(device, dtype):
    result, _ = check_divergence(*pair((3, 200), device), dtype=dtype)
    assert result.dtype == dtype


def test_many_dims(device):
    logits, teacher = pair((2,) * 7 + (9,), device)
    check_divergence(logits.permute(6, 4, 2, 0, 5, 3, 1, 7), teacher, reduction="none")


def test_rows_far_apart(device, far_apart):
    check_divergence(far_apart(device, 512), random((2, 512), BF16, device, grad=False))


@pytest.mark.gpu
@every_beta
@pytest.mark.parametrize(
    "shape", [(1, 3_000_001), (3, 151936), (700, 50257), (40000, 100)], ids=str
)
def test_large(beta, shape):
    logits, teacher = pair(shape, "cuda", BF16)
    first, _ = check_divergence(logits, teacher, beta=beta, reduction="none")
    assert torch.equal(first, fusedops.divergence(logits, teacher, beta=beta, reduction="none"))
