"""The fused head: bf16 on Hopper, and in the emulator."""

import contextlib
import math

import pytest
import torch
from head_oracle import BAND, BF16, IN_NORM, assert_gradient, check, problem, room_for
from inputs import relaid
from linear_oracle import head
from meters import counting_products, peak_bytes
from token_oracle import targets
from torch.utils.checkpoint import checkpoint

import fusedops


@pytest.fixture
def device(head_device):
    return head_device


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "hidden", "classes"),
    [(1, 8, 2), (257, 64, 192), (40, 224, 193), (70, 264, 600), (30, 448, 1100), (9, 384, 77)],
)
def test_sizes_that_end_inside_a_tile(device, tokens, hidden, classes):
    operands, target = problem(device, (tokens,), hidden, classes)
    check(operands, target)
    check(operands, target, stats=True, entropy=True)


OPTIONS = [
    {},
    {"reduction": "sum", "scale": 0.7, "z_loss": 1e-2},
    {"reduction": "none", "weight": True},
    {"softcap": 3.0, "scale": 1.5},
    {"softcap": 500.0, "reduction": "none"},
    {"label_smoothing": 0.2},
    {"label_smoothing": 0.1, "weight": True, "scale": 2.0, "reduction": "none"},
    {"label_smoothing": 0.3, "softcap": 2.0, "weight": True, "scale": -1.5},
    {"label_smoothing": 0.1, "softcap": 30.0, "reduction": "none"},
    {"label_smoothing": 0.1, "softcap": 43.0, "scale": 20.0, "atol": 2e-4},
    {"label_smoothing": 0.1, "softcap": 80.0, "scale": 20.0, "atol": 2e-4},
]


@pytest.mark.sanitize
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_loss_options(device, options, bias):
    operands, target = problem(device, (4, 190), bias=bias, ignored=0.2)
    if "weight" in options:
        options = {**options, "weight": torch.rand(403, device=device) + 0.1}
    check(operands, target, limit=room_for(2, operands[1]), **options)


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 3), slice(0, 3)], ids=str)
@pytest.mark.parametrize("options", [{}, {"softcap": 4.0, "scale": 1.3}], ids=str)
def test_each_result_has_its_gradient(device, options, used):
    operands, index = problem(device)
    limit = room_for(1, operands[1])
    check(operands, index, stats=True, entropy=True, used=used, limit=limit, **options)


def test_upstream_gradients_that_cancel(device):
    """A log-probability plus the LSE is the logit, which has no gradient by any other class."""
    (input, weight, _), index = problem(device)
    logprobs, lse, _ = fusedops.linear_token_logprobs(input, weight, index)
    gradients = torch.autograd.grad((logprobs + lse).sum(), (input, weight))
    exact = [each.detach().double().requires_grad_() for each in (input, weight)]
    expected = torch.autograd.grad((exact[0] * exact[1][index]).sum(), exact)
    for actual, truth, name in zip(gradients, expected, ["input", "weight"], strict=True):
        assert (actual - truth).norm() <= IN_NORM * truth.norm(), name


@pytest.mark.parametrize("trained", range(7))
def test_frozen_operands(device, trained):
    operands, target = problem(device, ignored=0.1)
    operands = [
        each.detach().requires_grad_(bool(trained >> i & 1)) for i, each in enumerate(operands)
    ]
    check(operands, target)
    check(operands, target.abs(), stats=True, used=slice(0, 1))


@pytest.mark.parametrize("ignored", [0.4, 0.97])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_ignored_row_may_hold_anything(device, reduction, ignored):
    operands, target = problem(device, (1100,), 16, 70, ignored=ignored)
    operands[0].detach()[target == -100] = math.nan
    found = check(operands, target, reduction=reduction, limit=room_for(2, operands[1]))
    assert (found[1][target == -100] == 0).all()


def test_every_token_ignored(device):
    (input, weight, bias), target = problem(device, (600,))
    loss = fusedops.linear_cross_entropy(
        input, weight, target.fill_(-100), linear_bias=bias, max_workspace_bytes=room_for(1, weight)
    )
    assert loss.isnan()
    assert all((each == 0).all() for each in torch.autograd.grad(loss, (input, weight, bias)))


@pytest.mark.parametrize("default_device", [False, True])
@pytest.mark.parametrize(
    ("trained", "bands", "products"), [(0, 2, 1), (1, 1, 2 * 2), (2, 2, 3), (2, 1, 2 + 2 * 3 - 1)]
)
def test_log_probabilities_take_the_fewest_products(
    device, trained, bands, products, default_device
):
    (input, weight, _), index = problem(device, (2 * BAND,), 8, 400, bias=False)
    operands = [x.requires_grad_(i < trained) for i, x in enumerate((input, weight))]
    mode = torch.device(input.device) if default_device else contextlib.nullcontext()
    with counting_products() as counted, mode:
        options = {"stats": True, "used": slice(0, 1), "limit": room_for(bands, weight)}
        check([*operands, None], index, **options)
    assert len(counted) == products


def test_checkpointing_holds_no_workspace(device):
    (input, weight, _), index = problem(device, bias=False)

    def picked(*operands):
        return fusedops.linear_token_logprobs(*operands, index).logprobs

    upstream, saved = torch.randn(index.shape, device=input.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda x: x):
        picked(input, weight)
    assert max(saved) == weight.nbytes
    results = checkpoint(picked, input, weight, use_reentrant=False), picked(input, weight)
    found = [torch.autograd.grad(each, (input, weight), upstream) for each in results]
    for actual, expected, name in zip(*found, ["input", "weight"], strict=True):
        assert_gradient(actual, expected.double(), name)


@pytest.mark.sanitize
@pytest.mark.parametrize("hidden", [8, 104, 248, 424])
def test_many_chunks_keep_a_running_sum(device, hidden):
    """Class 0 is rare until the last chunks, and class 1 stays far below fp16's range."""
    operands, target = problem(device, (8 * BAND,), hidden, 40, ignored=0.2)
    operands[2].detach()[:2] = -25
    target.masked_fill_((target == 0) | (target == 1), 2)[6 * BAND] = 0
    check(operands, target, limit=room_for(1, operands[1]))


@pytest.mark.gpu
@pytest.mark.parametrize("chunks", [128, 129])
def test_the_most_chunks_that_a_running_sum_takes(chunks):
    operands, target = problem("cuda", (chunks * BAND,), 520, 3000)
    check(operands, target, limit=room_for(1, operands[1]))


@pytest.mark.gpu
def test_a_small_workspace_is_all_that_is_held():
    (input, weight, _), target = problem("cuda", (8192,), 1024, 32_000, bias=False)
    limit = room_for(2, weight)
    held = peak_bytes(
        lambda: fusedops.linear_cross_entropy(input, weight, target, max_workspace_bytes=limit)
    )
    assert held <= input.nbytes + weight.nbytes + limit + 2**20


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("hidden", [184, 200, 216, 224, 248, 256])
def test_each_width_adds_its_chunks(device, hidden, dtype):
    """The bias's gradient takes eight columns more, which at 256 are a tile of their own."""
    operands, target = (
        head((BAND + 9,), hidden, 24, dtype, device),
        targets((BAND + 9,), 24, device),
    )
    with torch.autocast(device, BF16):
        check(operands, target, limit=room_for(1, operands[1]))


@pytest.mark.sanitize
@pytest.mark.parametrize("depth", [25, 40, 100, 10_000])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_target_far_below_the_maximum(device, reduction, depth):
    """In the first and the last of three bands."""
    operands, target = problem(device, (600,), 16, 300)
    operands[2].detach()[7] = -depth
    target.masked_fill_(target == 7, 8)[[3, 599]] = 7
    check(operands, target, reduction=reduction)


def test_a_low_temperature(device):
    operands, index = problem(device)
    check(operands, index, scale=25.0, atol=2e-4)
    check(operands, index, stats=True, scale=25.0, used=slice(0, 2), entropy=True, atol=2e-4)


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=str)
def test_minus_infinity_in_the_bias(device, options):
    (input, weight, bias), target = problem(device, classes=600)
    bias.detach()[:400] = -math.inf
    check([input, weight, bias], target % 200 + 400, **options)
    check([input, weight, bias], target % 200 + 400, stats=True, entropy=True, **options)


def test_a_target_at_minus_infinity(device):
    (input, weight, bias), target = problem(device, (5,))
    bias.detach().sub_(200)[target[0]] = -math.inf
    found = check([input, weight, bias], target, reduction="none", atol=1e-4)
    assert found[0][0] == math.inf


@pytest.mark.parametrize("margin", [15, 25])
def test_a_confident_prediction(device, margin):
    (input, weight, bias), target = problem(device)
    bias.detach()[11] = margin
    check([input, weight, bias], target.fill_(11), reduction="none", atol=0)


@pytest.mark.parametrize("bad", [403, -7])
def test_a_target_out_of_range_spoils_its_own_loss(device, bad):
    (input, weight, _), target = problem(device)
    target[5] = bad
    losses = fusedops.linear_cross_entropy(input, weight, target, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[5]]
    assert torch.autograd.grad(losses.sum(), input)[0].isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    "layout",
    [{"pads": [0, 3, 0]}, {"steps": [1, 1, 2], "offset": 1}, {"order": [2, 0, 1]}],
    ids=str,
)
def test_any_layout_of_the_hidden_states(device, layout):
    (input, weight, bias), target = problem(device, (3, 50))
    check([relaid(input, **layout), relaid(weight, pads=[0, 8]), relaid(bias, steps=[2])], target)


def test_autocast(device):
    operands, target = head((300,), 72, 403, torch.float32, device), targets((300,), 403, device)
    with torch.autocast(device, BF16):
        check(operands, target)


def test_the_same_bits(device):
    operands, target = problem(device, (700,), ignored=0.3)
    limit = room_for(1, operands[1])
    assert all(map(torch.equal, *[check(operands, target, limit=limit) for _ in range(2)]))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [576, 896, 2048, 2568])
def test_many_tiles_a_block(hidden):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    operands, target = problem("cuda", (5000,), hidden, 32_003, ignored=0.1)
    check(operands, target, limit=room_for(7, operands[1]))
    check(operands, target.abs(), stats=True, entropy=True, used=slice(0, 1), scale=12.0, atol=3e-4)


@pytest.mark.gpu
def test_a_graph_skips_the_tokens_that_each_replay_ignores():
    (input, weight, _), target = problem("cuda", (2000,))

    def step():
        limit = room_for(2, weight)
        loss = fusedops.linear_cross_entropy(input, weight, target, max_workspace_bytes=limit)
        return loss.detach(), *torch.autograd.grad(loss, (input, weight))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for ignored in (0.9, 0.0, 0.5):
        target.copy_(targets((2000,), 403, "cuda", ignored=ignored))
        graph.replay()
        assert all(map(torch.equal, captured, step()))


TEXT = """The river rose through the night, and by morning the lower field was a lake. Nobody in the
village was surprised: it had happened every spring for as long as anyone could remember. The farmer
moved his sheep to the hill, counted them twice, and went in to breakfast. In mathematics, a prime
number is a natural number greater than 1 that is not a product of two smaller natural numbers.
def mean(values):
    return sum(values) / len(values)
"""


def test_on_a_trained_model(device):
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    except OSError:
        pytest.skip(f"needs {name} from the Hugging Face Hub")
    with torch.no_grad():
        states = model.model(ids).last_hidden_state[0, :-1]
    operands = [
        x.detach().to(device, BF16).requires_grad_() for x in (states, model.lm_head.weight)
    ]
    check([*operands, None], ids[0, 1:].to(device), stats=True, used=slice(0, 1), atol=1e-4)


def test_a_bias_gradient_whose_terms_cancel(head_device):
    """No rounding of a target's own term may show, though the terms sum to a hundredth of each."""
    (input, weight, bias), target = problem(head_device, (40,), 16, 230)
    losses = fusedops.linear_cross_entropy(
        input, weight, target.fill_(3), linear_bias=bias, reduction="none", dtype=torch.float32
    )
    logits = torch.nn.functional.linear(*(each.detach().double() for each in (input, weight, bias)))
    terms, upstream = logits.softmax(1)[:, 3] - 1, torch.randn_like(losses)
    upstream[0] += (0.01 - terms @ upstream.double()) / terms[0]
    (found,) = torch.autograd.grad(losses, bias, upstream)
    torch.testing.assert_close(found[3].double(), terms @ upstream.double(), rtol=2e-2, atol=0)
