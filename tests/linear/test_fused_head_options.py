"""The fused head with several indices, a scale for each token, details and token weights."""

import itertools
import math
from unittest import mock

import pytest
import torch
from head_oracle import BAND, BF16, assert_gradient, check, problem, room_for
from meters import counting_products
from option_oracle import DETAILS, LOSS_DETAILS, check_options
from token_oracle import targets
from torch.nn import functional

import fusedops
from fusedops import _C
from fusedops._spec.tokens import for_loss
from fusedops._torch.ops.linear import ahead, loop


@pytest.fixture
def device(head_device):
    return head_device


@pytest.mark.sanitize
@pytest.mark.parametrize("options", [{}, {"softcap": 4.0, "entropy": True}], ids=str)
@pytest.mark.parametrize("picks", [2, 41])
def test_several_indices(device, picks, options):
    """Some are named twice, and the second is nearly certain."""
    operands, _ = problem(device, (40,), classes=250)
    index = targets((40, picks), 250, device)
    operands[2].detach()[9] = 10
    index[:, 1], index[::3, -1] = 9, index[::3, 0]
    scale = (torch.rand(40, device=device) + 0.5).requires_grad_()
    check(operands, index, stats=True, scale=scale, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("options", [{}, {"softcap": 6.0}, {"entropy": True}], ids=str)
def test_a_scale_for_each_token(device, options, trained):
    operands, index = problem(device, (2, 150))
    operands[2].detach()[300:] = -math.inf
    scale = torch.randn(2, 150, device=device) * 3
    scale[0, :3] = torch.tensor([0, 25, -25])
    options = {"stats": True, "atol": 2e-4, "limit": room_for(1, operands[1]), **options}
    if trained:
        check(operands, index % 300, scale=scale, used=slice(0, 1), **options)
    operands = [each.detach().requires_grad_(trained) for each in operands]
    check(operands, index % 300, scale=scale.requires_grad_(), **options)


def check_fused(name, operands, index, products, **options):
    """Only the fused head makes 403 classes in one product."""
    options |= {"linear_bias": operands[2], "gradient_tolerance": 2e-2}
    with counting_products() as counted:
        found = check_options(name, *operands[:2], index, **options)
    assert len(counted) == products
    return found


@pytest.mark.sanitize
@pytest.mark.parametrize("picks", [(), (5,), (40,)], ids=str)
def test_ignored_tokens_padding_and_details(device, picks):
    operands, _ = problem(device, (3, 20))
    index = targets((3, 20, *picks), 403, device, 0.3)
    operands[0].detach()[index.view(3, 20, -1)[..., 0] == -100] = math.nan
    options = {"ignore_index": -100, "details": DETAILS, "entropy": True, "scale": 0.8}
    check_fused("linear_token_logprobs", operands, index, 4, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.2}, {"softcap": 3.0, "z_loss": 0.01}], ids=str
)
def test_a_weighted_loss_with_details_and_a_learned_scale(device, options):
    operands, target = problem(device, (70,), ignored=0.2)
    options = options | {
        "token_weight": (torch.rand(70, device=device) * 3 - 1).requires_grad_(),
        "scale": torch.tensor(1.7, device=device, requires_grad=True),
        "dtype": torch.float32,
    }
    check_fused("linear_cross_entropy", operands, target, 3, details=LOSS_DETAILS, **options)
    frozen = [each.detach() for each in operands]
    check_fused("linear_cross_entropy", frozen, target, 1, **options)


def test_a_learned_scale_beside_a_large_common_offset(device):
    """In a second band too, whose target is far below its maximum."""
    operands, target = problem(device, (BAND + 5,), 16)
    operands[2].detach().sub_(20)[7] = -60
    target.masked_fill_(target == 7, 8)[-1] = 7
    check(operands, target, scale=torch.tensor(1.5, device=device, requires_grad=True))


@pytest.mark.parametrize("name", LOSS_DETAILS)
def test_each_detail_beside_a_target_far_below_the_maximum(device, name):
    operands, target = problem(device, (30,))
    operands[2].detach()[7] = -100
    target[::2] = 7
    frozen = [each.detach() for each in operands]
    check_fused("linear_cross_entropy", frozen, target, 1, details=(name,), dtype=torch.float32)


@pytest.mark.parametrize("equals", [(3, 5), (6, 7), (10, 200), (190, 402)], ids=str)
def test_argmax_is_the_first_of_equals(device, equals):
    (input, weight, bias), _ = problem(device, (2,))
    weight.detach()[equals[1]] = weight.detach()[equals[0]]
    bias.detach()[list(equals)] = 20
    index = torch.tensor(equals, device=device)
    _, details = fusedops.linear_token_logprobs(
        input, weight, index, linear_bias=bias, details=("argmax",)
    )
    assert details["argmax"].tolist() == [equals[0]] * 2


@pytest.mark.parametrize("hidden", [72, 12])
def test_a_compiled_call_with_a_frozen_head_works_ahead(device, hidden, monkeypatch):
    """A hidden size of 12 is not for the fused head, which the compiler can't know."""
    (input, weight, _), index = problem(device, (40,), hidden, 64, ignored=0.2)
    if device == "cpu":
        monkeypatch.setattr(ahead, "forms_input", lambda *_: True)
    upstream = torch.randn(40, device=input.device)

    def loss(input, weight):
        stats = fusedops.linear_token_logprobs(
            input, weight, index, ignore_index=-100, entropy=True
        )
        return stats.logprobs @ upstream

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with counting_products() as counted:
        (found,) = torch.autograd.grad(compiled(input, weight.detach()), input)
    assert len(counted) == (2 if hidden == 72 else 3) and found.dtype == BF16
    exact = input.detach().double().requires_grad_()
    losses = functional.cross_entropy(exact @ weight.detach().double().T, index, reduction="none")
    assert_gradient(found, *torch.autograd.grad(losses, exact, -upstream.double()), "input")


def test_a_frozen_head_is_sized_once_it_is_chosen(head_device):
    (input, weight, _), index = problem(head_device, (4,), 72, 64)
    with mock.patch.object(_C, "linear_workspace", wraps=_C.linear_workspace) as asked:
        fusedops.linear_token_logprobs(input, weight.detach(), index, details=("argmax",))
    assert asked.call_count == 2


def test_the_route_is_known_ahead(head_device):
    def aligned(hidden, dtype=BF16):
        return torch.randn(64, hidden, dtype=dtype, device=head_device)

    weights = [aligned(72), aligned(72, torch.float32), aligned(12), aligned(73)[:, 1:]]
    answers, target = [], torch.zeros(4, dtype=torch.int64, device=head_device)
    for weight, dtype, limit in itertools.product(weights, (BF16, torch.float16), (1 << 30, 9000)):
        head = loop.Head(weight[:4], weight, None, None, dtype, limit)
        tokens = for_loss(target, None, None, "mean", 0, None, None, 0)
        answers.append(loop.has_fused_head(weight, dtype, limit, len(target)))
        assert answers[-1] == ahead.is_fused(head, tokens, torch.float32)
    assert answers == [True, False, False, False] * 2 + [False] * 8
    assert loop.has_fused_head(
        weights[0].as_subclass(type("Other", (torch.Tensor,), {})), BF16, 1 << 30, 4
    )
