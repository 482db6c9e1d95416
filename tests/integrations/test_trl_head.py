"""fusedops.trl, through the forward that TRL gives a model, and its check of TRL."""

import math
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from causal_models import CLASSES, batch, build
from linear_oracle import distance
from meters import counting_products

import fusedops

utils = pytest.importorskip("trl.trainer.utils")
STOCK = utils._ChunkedLogProbFunction
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
TEMPERATURE = 0.7


@pytest.fixture(autouse=True)
def left_disabled():
    yield
    fusedops.trl.disable()


def headed(family="llama", device="cpu", outputs=OUTPUTS, **options):
    model = build(family, device)
    utils.add_fused_lm_head(model, TEMPERATURE, outputs=outputs, **options)
    return model


def inputs_with(extras, device="cpu"):
    """A support holds its label, with repeats and padding. Scored ids lie within it."""
    inputs = batch(device)
    others = torch.randint(CLASSES, (2, 9, 5)).to(device)
    support = torch.cat([others, inputs["input_ids"][..., None], others[..., :2]], -1)
    support[:, ::2, 1] = support[:, ::3, -1] = -1
    ids = {"support_ids": support, "score_ids": support[..., [1, 5, 0, 0]]}
    return inputs | {name: ids[name] for name in extras}


def oracle(model, input_ids, labels, support_ids=None, score_ids=None):
    """From the model's own logits. The model is in float64."""
    logits = model(input_ids=input_ids).logits[:, :-1] / TEMPERATURE
    whole = logprobs = logits.log_softmax(-1)
    if support_ids is not None:
        is_member = (support_ids[:, 1:, :, None] == torch.arange(CLASSES).to(labels)).any(2)
        logprobs = logits.masked_fill(~is_member, -math.inf).log_softmax(-1)
    found = {
        "log_probs": logprobs.gather(-1, input_ids[:, 1:, None])[..., 0],
        "entropy": -(whole.exp() * whole).sum(-1),
        "log_sum_sq_probs": (2 * whole.detach()).logsumexp(-1),
        "mean_logits": logits.detach().mean(-1),
        "is_top1": logits.argmax(-1) == labels[:, 1:],
    }
    is_ignored = labels[:, 1:] == -100
    found = {name: each.masked_fill(is_ignored, 0) for name, each in found.items()}
    if score_ids is not None:
        ids = score_ids[:, 1:]
        is_left_out = is_ignored[..., None] | (ids < 0)
        found["score_log_probs"] = logprobs.gather(-1, ids.clamp(min=0)).masked_fill(is_left_out, 0)
    return found


def with_gradients(model, results):
    names = [name for name in (*OUTPUTS, "score_log_probs") if name in results]
    pulled = [results[name] for name in names if results[name].requires_grad]
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(each.shape, generator=generator).to(each) for each in pulled]
    leaves = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.cat(
        [each.flatten() for each in torch.autograd.grad(pulled, leaves, upstream)]
    )
    return {name: results[name] for name in names} | {"gradients": gradients}


def scored(model, **inputs):
    return with_gradients(model, model(**inputs, fused_lm_head=True))


def assert_alike(found, wanted, tolerance):
    assert found.keys() == wanted.keys()
    for name, each in wanted.items():
        assert found[name].shape == each.shape, name
        assert distance(found[name], each) <= tolerance * each.double().norm(), name


@pytest.mark.parametrize(
    "extras", [(), ("score_ids",), ("support_ids",), ("support_ids", "score_ids")], ids="+".join
)
@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere", "phi"])
def test_every_output_and_gradient(real_device, family, extras):
    model, inputs = headed(family, real_device), inputs_with(extras, real_device)
    if family == "phi":
        torch.nn.init.normal_(model.lm_head.bias)
    fusedops.trl.enable()
    ours = scored(model, **inputs)
    assert fusedops.trl.status() == (True, 1, 0, None)
    assert ours["is_top1"].dtype == torch.bool and ours["log_probs"].dtype == torch.float32
    assert_alike(ours, with_gradients(model.double(), oracle(model, **inputs)), 5e-5)


def call(head, hidden, weight, targets, outputs=OUTPUTS, support_ids=None, score_ids=None):
    return head.apply(
        hidden, weight, None, targets, 1.0, 64, None, 1.0, outputs, support_ids, score_ids
    )


def enabled_head(**options):
    fusedops.trl.enable(**options)
    return utils._ChunkedLogProbFunction


def test_the_first_of_equal_logits_is_the_top_one(real_device):
    hidden = torch.tensor([[1.0, 3, 3, 0]] * 4, device=real_device)
    operands = hidden, torch.eye(4, device=real_device), torch.arange(4, device=real_device)
    assert call(enabled_head(), *operands)[4].tolist() == [False, True, False, False]


def test_logits_that_bf16_would_round_to_a_tie(real_device):
    hidden, weight = torch.zeros(2, 2, 8, dtype=torch.bfloat16, device=real_device)
    hidden[:, 0], hidden[:, 1], weight[:, 0], weight[1, 1] = 16, 1 / 32, 1, 1
    targets = torch.arange(2, device=real_device)
    assert call(enabled_head(), hidden, weight, targets)[4].tolist() == [False, True]


def test_supports_at_their_edges(real_device):
    """A confident token, one alone, an empty support, one far down, and an id out of range."""
    logits = [[40.0, 0, 50], [1, 2, 3], [1, 2, 3], [0, 1, 200], [0, 1, 2]]
    hidden = torch.tensor(logits, device=real_device, requires_grad=True)
    support = torch.tensor([[0, 1, -1], [-1, 0, 0], [-1, -1, -1], [1, 0, -1], [0, 1, 7]])
    weight, targets = (
        torch.eye(3, device=real_device),
        torch.zeros(5, dtype=int, device=real_device),
    )
    found = call(enabled_head(), hidden, weight, targets, support_ids=support.to(real_device))[0]
    small, usual = math.exp(-40), math.log1p(math.e)
    assert found.tolist() == pytest.approx([-small, 0, 0, -usual, -usual], rel=1e-4, abs=0)
    gradient = torch.autograd.grad(found.sum(), hidden)[0].cpu()
    slopes = torch.tensor([small, 0, 0, math.e / (1 + math.e), math.e / (1 + math.e)])
    errors = gradient - slopes[:, None] * torch.tensor([1, -1, 0])
    assert (errors.abs() <= 1e-4 * slopes[:, None]).all()


@pytest.mark.parametrize("trains_head", [False, True])
@pytest.mark.parametrize("kind", ["bf16", "autocast", "fp32 head", "cast to fp32"])
def test_dtypes(real_device, kind, trains_head):
    """No further from float64 than TRL's own head is, give or take."""
    hidden, weight = torch.randn(300, 64).bfloat16(), (torch.randn(520, 64) / 4).bfloat16()
    targets, upstream = torch.randint(520, (300,)).to(real_device), torch.randn(300).to(real_device)
    hidden = hidden.float() if kind in ("autocast", "cast to fp32") else hidden
    weight = weight.float() if kind in ("autocast", "fp32 head") else weight

    def results(function, *operands):
        operands = [each.detach().to(real_device) for each in operands]
        leaves = [each.requires_grad_() for each in operands[: 1 + trains_head]]
        with torch.autocast(real_device, torch.bfloat16, enabled=kind == "autocast"):
            found = function(*operands, targets)[0]
        return found, *torch.autograd.grad(found, leaves, upstream.to(found))

    def formula(hidden, weight, targets):
        return [-torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")]

    exact = results(formula, hidden.double(), weight.double())
    theirs, ours = (
        results(partial(call, each), hidden, weight) for each in (STOCK, enabled_head())
    )
    for found, rough, wanted in zip(ours, theirs, exact, strict=True):
        assert found.dtype == rough.dtype
        assert distance(found, wanted) <= max(2 * distance(rough, wanted), 1e-5 * wanted.norm())


@pytest.mark.parametrize("extras", [(), ("support_ids", "score_ids")], ids="+".join)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_batch_with_no_label_gives_a_zero_with_gradients(real_device, dtype, extras):
    model, inputs = headed(device=real_device).to(dtype), inputs_with(extras, real_device)
    inputs["labels"].fill_(-100)
    fusedops.trl.enable()
    assert not any(each.any() for each in scored(model, **inputs).values())


def test_prompts_and_padding_cost_no_products():
    model, inputs = headed(), batch()
    fusedops.trl.enable()
    with counting_products() as products, torch.no_grad():
        model(**inputs, fused_lm_head=True)
    counted = (inputs["labels"][:, 1:] != -100).sum()
    assert sum(rows for rows, _ in products) == counted < inputs["labels"][:, 1:].numel()


def test_the_workspace_limit_is_kept():
    operands = torch.randn(64, 8), torch.randn(256, 8), torch.randint(256, (64,))
    head = enabled_head(max_workspace_bytes=16 << 10)
    with counting_products() as products:
        call(head, *operands)
    assert max(rows for rows, _ in products) <= 16 and sum(rows for rows, _ in products) == 64


def operands_on_a_gpu(trains_head):
    hidden = torch.randn(512, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = torch.randn(1024, 64, dtype=torch.bfloat16, device="cuda", requires_grad=trains_head)
    return hidden, weight, torch.randint(1024, (512,), device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("has_columns", [False, True])
@pytest.mark.parametrize("trains_head", [False, True])
def test_no_wait_for_the_device(trains_head, has_columns):
    head, operands = enabled_head(), operands_on_a_gpu(trains_head)
    ids = operands[2][:, None].repeat(1, 3) if has_columns else None
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(head, *operands, support_ids=ids, score_ids=ids)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert operands[0].grad.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("trains_head", "count"), [(False, 2), (True, 3)])
def test_metrics_cost_no_products_on_the_fused_head(trains_head, count):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    head = enabled_head()
    with counting_products() as products:
        call(head, *operands_on_a_gpu(trains_head))[0].sum().backward()
    assert len(products) == count


def test_a_compiled_model_is_counted_and_not_compiled_again():
    model, inputs = headed(), batch()
    wanted = scored(model, **inputs)
    fusedops.trl.enable()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    scored(compiled, **inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_alike(scored(compiled, **inputs), wanted, 1e-5)
    assert fusedops.trl.status().fused_calls == 2


class Quantized(torch.Tensor):
    pass


@pytest.mark.parametrize("cause", ["Quantized", "ZeRO-3", "'variance'"])
def test_what_cannot_be_fused_stays_on_trl_and_warns_once(cause):
    hidden, weight = torch.randn(5, 8, requires_grad=True), torch.randn(9, 8)
    weight = weight.as_subclass(Quantized) if cause == "Quantized" else weight
    if cause == "ZeRO-3":
        weight.ds_id = 0
    operands = hidden, weight, torch.arange(5), ("variance",) if cause == "'variance'" else ()
    head = enabled_head()
    with pytest.warns(UserWarning, match=f"not running on fusedops.*{cause}") as caught:
        results = [call(head, *operands)[0] for _ in range(2)]
    assert len(caught) == 1 and torch.equal(results[1], call(STOCK, *operands)[0])
    status = fusedops.trl.status()
    assert status[:3] == (True, 0, 2) and cause in status.reason


def state_of_trl():
    from trl.trainer.base_trainer import _BaseTrainer

    return dict(vars(utils)), dict(vars(_BaseTrainer))


def test_disable_undoes_any_number_of_enables():
    model, before = headed(), state_of_trl()
    assert fusedops.trl.status() == (False, 0, 0, None)
    for _ in range(2):
        fusedops.trl.enable()
        scored(model, **batch())
        assert fusedops.trl.status() == (True, 1, 0, None)
    with pytest.raises(TypeError, match="max_workspace_bytes"):
        fusedops.trl.enable(max_workspace_bytes="1 GiB")
    assert fusedops.trl.status() == (True, 1, 0, None)
    with mock.patch.object(utils, "_ChunkedLogProbFunction", STOCK):
        assert not fusedops.trl.status().patched
    for _ in range(2):
        fusedops.trl.disable()
        assert state_of_trl() == before and fusedops.trl.status() == (False, 0, 0, None)


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
        fusedops.enabled,
    ],
)
def test_the_check_works_anywhere_and_leaves_no_trace(context):
    random_state = torch.get_rng_state()
    with context(), warnings.catch_warnings():
        warnings.simplefilter("error")
        fusedops.trl.enable()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert fusedops.trl.status() == (True, 0, 0, None)


def changed_head(arguments=lambda *given: given, results=lambda *found: found):
    class Changed:
        forward = STOCK.forward

        @staticmethod
        def apply(*given):
            return results(*STOCK.apply(*arguments(*given)))

    return Changed


def with_twice_the_gradient(value):
    return 2 * value - value.detach()


class WithAnotherArgument:
    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, smoothing=0.0):
        raise AssertionError


def with_its_own_head(model, add=utils.add_fused_lm_head, **options):
    add(model, **options)
    model.forward = mock.patch.object(utils, "_ChunkedLogProbFunction", STOCK)(model.forward)


HEAD = "_ChunkedLogProbFunction"
CHANGES = {
    "its head takes": (HEAD, WithAnotherArgument),
    "AttributeError": (HEAD, None),
    "its loss differs": (HEAD, changed_head(lambda *a: (*a[:9], None, a[10]))),
    "its mean_logits differs": (
        HEAD,
        changed_head(results=lambda *r: (*r[:3], r[3] * 0.7, *r[4:])),
    ),
    "its is_top1 differs": (HEAD, changed_head(results=lambda *r: (*r[:4], r[4] & False, r[5]))),
    "head's weight differs": (
        HEAD,
        changed_head(lambda *a: (a[0], with_twice_the_gradient(a[1]), *a[2:])),
    ),
    "its models do not call": ("add_fused_lm_head", with_its_own_head),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_trl_that_differs_is_refused(monkeypatch, cause):
    monkeypatch.setattr(utils, *CHANGES[cause])
    before = state_of_trl()
    with pytest.raises(RuntimeError, match=rf"^TRL is \d.*{cause}.*: expected a head like TRL 1"):
        fusedops.trl.enable()
    assert state_of_trl() == before and not fusedops.trl.status().patched
