"""Whatever lies between a head's input and the loss is either exact or refused."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from causal_models import (
    CLASSES,
    SIZES,
    assert_trains_alike,
    batch,
    build,
    traces_of,
    transformers,
    with_lora,
)

from fusedops.transformers import patch, unpatch

RECIPES = {
    "below the head": ("llama", ["v_proj"], {}),
    "modules_to_save": ("phi", ["v_proj"], {"modules_to_save": ["lm_head"]}),
    "both saved, tied": ("qwen3", ["v_proj"], {"modules_to_save": ["lm_head", "embed_tokens"]}),
    "on the head": ("gemma2", ["lm_head", "v_proj"], {"r": 3, "lora_dropout": 0.3}),
    "with biases": ("phi", ["lm_head"], {"lora_bias": True, "r": CLASSES + 4}),
    "DoRA": ("phi", ["lm_head"], {"use_dora": True}),
    "trainable tokens, tied": ("qwen3", ["v_proj"], {"trainable_token_indices": [5, 7, 60]}),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_peft_recipes(real_device, recipe, patch_first):
    family, targets, more = RECIPES[recipe]
    base, inputs = build(family, real_device), batch(real_device)
    model = copy.deepcopy(base)
    stock = with_lora(base, *targets, **more)
    if patch_first:
        model = with_lora(patch(model), *targets, **more)
    else:
        model = patch(with_lora(model, *targets, **more))
    assert_trains_alike(stock, model, **inputs)
    with torch.autocast(real_device, torch.bfloat16):
        assert_trains_alike(stock, model, 0.03, **inputs)
    with stock.disable_adapter(), model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(model(**inputs).loss, stock(**inputs).loss)
    assert traces_of(unpatch(model).get_base_model()) == traces_of(stock.get_base_model())


def test_an_fp32_adapter_on_a_bf16_head_and_then_merged(real_device):
    stock = with_lora(build("llama", real_device).bfloat16(), "lm_head", r=3)
    model = patch(copy.deepcopy(stock))
    assert_trains_alike(stock, model, 0.03, **batch(real_device))
    stock, model = (each.merge_and_unload().requires_grad_() for each in (stock, model))
    assert_trains_alike(stock, model, 0.03, **batch(real_device))


def test_a_copy_with_an_adapted_head_in_one_graph():
    stock = with_lora(build("phi"), "lm_head")
    compiled = torch.compile(copy.deepcopy(patch(stock)), fullgraph=True, backend="aot_eager")
    assert_trains_alike(unpatch(stock), compiled, **batch(), use_cache=False)


def with_loss_module(_, logits, labels):
    return torch.nn.CrossEntropyLoss()(logits.view(-1, CLASSES), labels.view(-1))


@pytest.mark.parametrize("cause", ["a loss module", "a hook", "a break after the head"])
def test_compiled_with_the_loss_outside_the_graph(cause):
    class Small(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = 2 * self.lm_head(self.model.embed_tokens(input_ids))
            if cause == "a break after the head":
                torch._dynamo.graph_break()
            return transformers.modeling_outputs.CausalLMOutput(self.loss(logits, labels), logits)

        loss = with_loss_module if cause == "a loss module" else causal_loss

    torch.compiler.reset()
    stock = Small(transformers.LlamaConfig(**SIZES))
    if cause == "a hook":
        stock.lm_head.register_forward_hook(torch.compiler.disable(lambda *_: None))
    compiled = torch.compile(patch(copy.deepcopy(stock)), backend="aot_eager")
    for _ in range(2):
        assert_trains_alike(stock, compiled, **batch())


def test_a_weight_that_was_replaced_by_a_longer_one():
    stock = build()
    stock.lm_head.weight = torch.nn.Parameter(torch.randn(CLASSES + 3, 32))
    stock.config.vocab_size += 3
    assert_trains_alike(stock, patch(copy.deepcopy(stock)), **batch())


def test_hooks_that_change_or_keep_what_they_see():
    def keep(_module, args, logits):
        kept.append((args[0], logits))
        return logits * 2

    stock, kept = build("phi"), []
    model = patch(copy.deepcopy(stock))
    for each in (stock, model):
        each.lm_head.register_forward_pre_hook(lambda _module, args: args[0].tanh())
        each.lm_head.register_forward_hook(keep)
    assert_trains_alike(stock, model, **batch())
    (their_input, their_logits), (input, logits) = kept
    assert input.equal(their_input) and logits.shape == their_logits.shape
    assert type(F.linear(input, model.lm_head.weight)) is torch.Tensor
    with pytest.raises(RuntimeError, match="patch builds no logits"):
        logits.argmax(-1)


def test_a_device_map_that_offloads_the_head(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    stock = build("phi")
    places = {"model": "cpu", "lm_head": "disk"}
    stock, model = (
        accelerate.dispatch_model(copy.deepcopy(stock), places, offload_dir=tmp_path / name)
        for name in ("stock", "patched")
    )
    assert model.lm_head.weight.is_meta
    assert_trains_alike(stock, patch(model), **batch())


def causal_loss(model, logits, labels):
    return model.loss_function(logits, labels, logits.shape[-1])


def variant(change=lambda _, logits: logits, extra=lambda _: 0, loss=causal_loss):
    class Variant(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **keywords):
            logits = change(self, self.lm_head(self.model(input_ids)[0]))
            total = loss(self, logits, labels) + extra(logits)
            return transformers.modeling_outputs.CausalLMOutput(total, logits)

    model = Variant(transformers.LlamaConfig(**SIZES))
    model.loss_type = "ForCausalLM"
    return model


def in_place(_, logits):
    logits /= 3
    logits += torch.arange(CLASSES) / 50
    return logits.mul_(2)


def of_chosen_tokens(_, logits, labels):
    is_chosen = labels[:, 1:] % 3 != 0
    return F.cross_entropy(logits[..., :-1, :][is_chosen], labels[:, 1:][is_chosen])


def weighted_by_token(_, logits, labels):
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses * torch.arange(labels.shape[1])).mean()


def weighted_by_class(_, logits, labels):
    loss = torch.nn.CrossEntropyLoss(torch.arange(CLASSES) / 9, label_smoothing=0.2)
    return loss(logits.flatten(0, 1), labels.flatten())


def of_each_row(_, logits, labels):
    return sum(F.cross_entropy(logits[at], labels[at]) for at in range(logits.size(0)))


@pytest.mark.parametrize(
    "make",
    [
        partial(variant, lambda _, logits: 0.5 * logits - (torch.arange(CLASSES) == 50).float()),
        partial(variant, lambda _, logits: logits[..., :-1].contiguous()),
        partial(variant, lambda model, logits: logits * model.model.norm.weight[0]),
        partial(variant, lambda _, logits: torch.tanh(logits / 2) * -5),
        partial(variant, lambda _, logits: logits - logits.double() / 4 + 3),
        partial(variant, lambda _, logits: (logits / torch.tensor(2)).tanh() * torch.tensor(2)),
        partial(variant, lambda _, logits: logits + logits.detach()),
        partial(variant, in_place),
        partial(variant, loss=of_chosen_tokens),
        partial(variant, loss=weighted_by_token),
        partial(variant, loss=weighted_by_class),
        partial(variant, loss=of_each_row),
        partial(variant, loss=lambda _, logits, labels: F.cross_entropy(logits.mT, labels)),
    ],
)
def test_what_a_formula_can_hold_is_exact(make):
    stock = make()
    assert_trains_alike(stock, patch(copy.deepcopy(stock)), **batch())


def hooked(kind, hook):
    model = build()
    getattr(model.lm_head, f"register_{kind}_hook")(hook)
    return model


def with_own_loss():
    model = build()
    model.loss_function = lambda logits, **_: logits.mean()
    return model


def with_own_product():
    class Head(torch.nn.Linear):
        def forward(self, input):
            return input @ self.weight.T

    model = build()
    model.lm_head = Head(32, CLASSES)
    return model


def stale_view(_, logits):
    view = logits.view(logits.shape)
    logits *= 2
    return view


def without_gradient(_, logits):
    with torch.set_grad_enabled(not torch.is_grad_enabled()):
        return logits * 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(variant, lambda _, logits: logits.clamp(max=500)), "clamp.* a scale and a cap"),
        (partial(variant, lambda _, logits: logits.tanh().tanh()), "applies tanh"),
        (partial(variant, lambda _, logits: logits.tanh() + torch.ones(CLASSES)), "applies add"),
        (partial(variant, lambda _, logits: logits * torch.ones(8, 1)), "applies mul"),
        (partial(variant, lambda _, logits: logits * logits), "applies mul"),
        (partial(variant, lambda _, logits: 1 - logits), "applies rsub"),
        (partial(variant, lambda _, logits: logits.view(1, CLASSES, -1)), "applies view"),
        (partial(variant, lambda _, logits: logits.flatten(1)), "applies flatten"),
        (partial(variant, lambda _, logits: logits[..., 0]), "applies getitem"),
        (partial(variant, lambda _, logits: torch.cat([logits])), "applies cat"),
        (partial(variant, stale_view), "in place"),
        (partial(variant, without_gradient), "turns gradients on or off"),
        (partial(variant, extra=lambda logits: logits.logsumexp(-1).mean()), "term.* logsumexp"),
        (partial(variant, extra=lambda logits: 1e-4 * logits.square().sum()), "further term"),
        (partial(variant, loss=lambda *_: torch.ones(())), "takes no cross-entropy"),
        (partial(hooked, "forward", lambda _m, _a, logits: logits.relu()), "relu.* has hooks"),
        (partial(hooked, "full_backward", lambda *_: None), "hooks on backward"),
        (with_own_loss, "its loss function is <lambda>"),
        (with_own_product, r"don't come from a call of linear in its head, a .*Head"),
    ],
)
def test_what_would_differ_is_refused(make, cause):
    model = make()
    before = traces_of(model)
    with pytest.raises(ValueError, match=cause):
        patch(model)
    assert traces_of(model) == before


def test_a_later_change_is_followed_or_refused():
    stock = build("gemma2")
    model = patch(copy.deepcopy(stock))
    stock.config.final_logit_softcapping = model.config.final_logit_softcapping = 1.5
    assert_trains_alike(stock, model, **batch())
    with model.lm_head.register_forward_hook(lambda _module, _args, logits: logits.relu()):
        with pytest.raises(ValueError, match="applies relu"):
            model(**batch())
        assert model(batch()["input_ids"]).logits.min() == 0
    assert_trains_alike(stock, model, **batch())
