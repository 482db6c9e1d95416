"""fusedops.transformers.patch on small models of each family, against their own forward pass."""

import copy
import inspect

import pytest
import torch
from causal_models import (
    CLASSES,
    FAMILIES,
    SIZES,
    assert_trains_alike,
    batch,
    build,
    pickled,
    traces_of,
    transformers,
    with_lora,
)

from fusedops.transformers import patch, unpatch


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(real_device, family):
    stock, inputs = build(family, real_device), batch(real_device)
    if stock.lm_head.bias is not None:
        stock.lm_head.bias.detach().normal_()
    patched = patch(copy.deepcopy(stock))
    assert_trains_alike(stock, patched, **inputs)
    for count in (23, torch.tensor(23)):
        assert_trains_alike(stock, patched, **inputs, num_items_in_batch=count)
    assert_trains_alike(
        stock, patched, **inputs, shift_labels=inputs["labels"].flip(1).contiguous()
    )
    with torch.autocast(real_device, torch.bfloat16):
        assert_trains_alike(stock, patched, 0.03, **inputs)
    assert_trains_alike(
        stock.bfloat16(), patch(patched.bfloat16(), skip_ignored=True), 0.03, **inputs
    )


def test_no_logits_are_built():
    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), keywords=None):
            result = function(*args, **(keywords or {}))
            if torch.is_tensor(result) and result.shape[-1:] == (CLASSES,):
                sizes.append(result.numel())
            return result

    model, sizes = patch(build("gemma2")), []
    with Sizes():
        model(**batch())
    assert set(sizes) == {0}


def test_other_calls_are_as_before(tmp_path):
    stock, inputs = build("gemma2"), batch()
    state = torch.get_rng_state()
    patched = patch(copy.deepcopy(stock))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in patched.modules())
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    assert patched(inputs["input_ids"]).logits.equal(stock(inputs["input_ids"]).logits)
    assert patched(**inputs, return_dict=False)[1] is None

    ours, theirs = (model.eval()(**inputs) for model in (patched, stock))
    assert ours.logits.equal(theirs.logits) and ours.loss.equal(theirs.loss)
    ours, theirs = (
        model.generate(inputs["input_ids"], max_new_tokens=4) for model in (patched, stock)
    )
    assert ours.equal(theirs)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(stock)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_unpatch_leaves_no_trace():
    model = build()
    before = traces_of(model)
    assert unpatch(unpatch(patch(patch(model)))) is model
    assert traces_of(model) == before and model(**batch()).logits.shape == (2, 9, CLASSES)


def test_a_copy_trains_its_own_weights():
    stock = build("cohere")
    patched = patch(copy.deepcopy(stock))
    copies = copy.deepcopy(patched), pickled(patched)
    patched.lm_head.weight.detach().zero_()
    for each in copies:
        assert_trains_alike(stock, each, **batch())
        assert unpatch(each)(**batch()).logits.shape == (2, 9, CLASSES)


def test_a_vocabulary_resized_later():
    stock = build()
    patched = patch(copy.deepcopy(stock))
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(CLASSES + 7, mean_resizing=False)
    assert_trains_alike(stock, patched, **batch())


def test_gradient_checkpointing_and_compile(real_device):
    stock = build("gemma2", real_device)
    patched = patch(copy.deepcopy(stock))
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_trains_alike(stock, compiled, **batch(real_device), use_cache=False)
    patched.gradient_checkpointing_enable()
    assert_trains_alike(stock, patched, **batch(real_device), use_cache=False)


def test_trainer_accumulates_gradients_alike(tmp_path):
    pytest.importorskip("accelerate")
    rows = [dict(zip(batch(), row, strict=True)) for row in zip(*batch().values(), strict=True)] * 2
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=2,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    stock = build()
    trainers = [
        transformers.Trainer(model, arguments, train_dataset=rows)
        for model in (patch(copy.deepcopy(stock)), stock)
    ]
    ours, theirs = (trainer.train().training_loss for trainer in trainers)
    assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = (trainer.predict(rows).predictions for trainer in trainers)
    assert ours.shape == theirs.shape == (4, 9, CLASSES)


def test_an_adapter_below_the_head():
    stock = with_lora(build(), "v_proj")
    assert_trains_alike(stock, patch(copy.deepcopy(stock)), **batch())


@pytest.mark.filterwarnings("ignore:.*embedding")
def test_an_adapter_on_the_head_is_refused_before_or_after():
    with pytest.raises(ValueError, match=r"its head is a peft\..* adapter"):
        patch(with_lora(build(), "lm_head"))
    model = with_lora(patch(build()), "lm_head")
    for _ in range(2):
        with pytest.raises(ValueError, match="adapter"):
            model(**batch())
    assert unpatch(model)(**batch()).logits.shape == (2, 9, CLASSES)


def variant(change=lambda _, logits: logits, extra=lambda _: 0):
    class Variant(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **keywords):
            logits = change(self, self.lm_head(self.model(input_ids)[0]))
            return self.loss_function(logits, labels, logits.shape[-1]) + extra(logits), logits

    model = Variant(transformers.LlamaConfig(**SIZES))
    model.loss_type = "ForCausalLM"
    return model


def hooked():
    model = build()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)
    return model


def with_own_loss():
    model = build()
    model.loss_function = lambda logits, **_: logits.mean()
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: variant(lambda _, logits: logits.clamp(max=500)), "more than a scale and a cap"),
        (lambda: variant(lambda _, logits: logits + (torch.arange(CLASSES) == 50)), "more than a"),
        (lambda: variant(lambda _, logits: logits[..., :-1]), "slices or reshapes"),
        (lambda: variant(lambda m, logits: logits * m.model.norm.weight[0]), "trained parameters"),
        (lambda: variant(extra=lambda logits: 1e-4 * logits.logsumexp(-1).square().mean()), "term"),
        (lambda: variant(extra=lambda logits: 1e-4 * logits.square().sum()), "further term"),
        (hooked, "has hooks"),
        (with_own_loss, "its loss function is <lambda>"),
    ],
)
def test_what_would_differ_is_refused(make, cause):
    model = make()
    before = traces_of(model)
    with pytest.raises(ValueError, match=cause):
        patch(model)
    assert traces_of(model) == before


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="model is of type Linear"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="no output embeddings"):
        patch(build().model)
