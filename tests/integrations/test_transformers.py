"""fusedops.transformers.patch on small models of each family, against their own forward pass."""

import copy
import inspect

import pytest
import torch
from causal_models import (
    CLASSES,
    FAMILIES,
    OTHER_KINDS,
    SIZES,
    assert_trains_alike,
    batch,
    build,
    build_other,
    pickled,
    step,
    traces_of,
    transformers,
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


@pytest.mark.parametrize("family", OTHER_KINDS)
def test_encoder_decoders_and_masked_models(real_device, family):
    stock, inputs = build_other(family, real_device)
    patched = patch(copy.deepcopy(stock))
    assert_trains_alike(stock, patched, **inputs)
    assert_trains_alike(stock, pickled(patched), **inputs)
    ours, theirs = (model(**inputs, return_dict=False) for model in (patched, stock))
    assert ours[1] is None and len(ours) == len(theirs)
    with torch.autocast(real_device, torch.bfloat16):
        assert_trains_alike(stock, patched, 0.03, **inputs)
    halved = {name: each.bfloat16() for name, each in inputs.items() if each.is_floating_point()}
    assert_trains_alike(stock.bfloat16(), patched.bfloat16(), 0.05, **{**inputs, **halved})


def test_a_model_that_drops_unmasked_tokens_itself():
    stock, inputs = build_other("modernbert", sparse_prediction=True)
    assert_trains_alike(stock, patch(copy.deepcopy(stock)), **inputs)


def test_a_second_loss_beside_logits_of_another_name():
    stock = transformers.BertForPreTraining(transformers.BertConfig(**SIZES))
    inputs = {**batch(), "next_sentence_label": torch.tensor([0, 1])}
    (ours, gradients), (theirs, wanted) = (
        step(each, **inputs) for each in (patch(copy.deepcopy(stock)), stock)
    )
    assert ours.prediction_logits is None and ours[1] is None
    torch.testing.assert_close((ours[0], ours[2], gradients), (theirs[0], theirs[2], wanted))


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


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="model is of type Linear"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="no output embeddings"):
        patch(build().model)
