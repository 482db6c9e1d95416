"""A patched model under accelerate, PEFT and torch.compile, and its copies."""

import copy
import functools
import inspect
import pickle
import pickletools

import pytest
import torch
from causal_models import (
    CLASSES,
    accelerating,
    assert_trains_alike,
    batch,
    build,
    pickled,
    traces_of,
    with_lora,
)

from fusedops.transformers import patch, unpatch

accelerate = pytest.importorskip("accelerate")


@pytest.fixture
def accelerator():
    with accelerating() as accelerator:
        yield accelerator


def products_dtype(model):
    seen = []
    layer = next(each for name, each in model.named_modules() if name.endswith("q_proj"))
    with layer.register_forward_hook(lambda _module, _args, result: seen.append(result.dtype)):
        model(**batch())
    return seen[0]


def assert_acts_as(stock, model, is_patched):
    assert products_dtype(model) == products_dtype(stock)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    if is_patched:
        assert_trains_alike(stock, model, 0.03, **batch())
    else:
        assert model(**batch()).logits.equal(stock(**batch()).logits)


@pytest.mark.parametrize("adapted", [False, True], ids=["plain", "peft"])
@pytest.mark.parametrize(
    "history",
    [
        "patch prepare",
        "prepare patch",
        "patch prepare patch",
        "patch prepare unpatch",
        "prepare patch unpatch",
        "patch prepare unpatch patch",
        "patch prepare unwrap",
        "prepare patch unwrap",
        "patch prepare patch unwrap",
        "patch prepare unpatch unwrap",
        "prepare patch unwrap unpatch",
        "prepare patch copy unwrap pickle unpatch patch",
    ],
)
def test_any_history_leaves_a_model_whose_copies_are_their_own(accelerator, history, adapted):
    stock = with_lora(build(), "v_proj") if adapted else build()
    model, is_patched = copy.deepcopy(stock), False
    steps = {
        "prepare": accelerator.prepare,
        "unwrap": functools.partial(accelerator.unwrap_model, keep_fp32_wrapper=False),
        "copy": copy.deepcopy,
        "pickle": pickled,
    }
    for name in history.split():
        if name in steps:
            stock, model = steps[name](stock), steps[name](model)
        else:
            is_patched = name == "patch"
            (patch if is_patched else unpatch)(model)
    assert_acts_as(stock, model, is_patched)

    model.zero_grad()
    for duplicate in (copy.deepcopy, pickled):
        theirs, ours = duplicate(stock), duplicate(model)
        for each in (theirs, ours):
            each.get_input_embeddings().weight.detach().neg_()
        assert_acts_as(theirs, ours, is_patched)
        assert_acts_as(theirs, unpatch(ours), is_patched=False)
    assert all(each.grad is None for each in model.parameters())
    assert_acts_as(stock, model, is_patched)


@pytest.mark.parametrize("patch_first", [False, True])
def test_unwrapped_and_unpatched_it_holds_nothing_of_ours(accelerator, patch_first):
    model = build()
    for change in (patch, accelerator.prepare)[:: 1 if patch_first else -1]:
        model = change(model)
    unpatch(accelerator.unwrap_model(model, keep_fp32_wrapper=False))
    assert b"fusedops" not in pickle.dumps(model)


def doubled(forward, *args, **keywords):
    output = forward(*args, **keywords)
    output.loss = 2 * output.loss
    return output


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_wrapper_that_is_no_method(patch_first):
    def wrap(model):
        model.forward = functools.partial(doubled, model.forward)
        return model

    stock = build()
    model = wrap(patch(copy.deepcopy(stock))) if patch_first else patch(wrap(copy.deepcopy(stock)))
    wrap(stock)
    for each in (copy.deepcopy(model), pickled(model), patch(model), pickled(model)):
        assert_trains_alike(stock, each, **batch())
        assert unpatch(each)(**batch()).loss.equal(stock(**batch()).loss)


def test_the_hooks_of_a_device_map():
    stock = build()
    model = accelerate.hooks.add_hook_to_module(copy.deepcopy(stock), accelerate.hooks.ModelHook())
    before, forward = traces_of(model), model.forward
    assert_trains_alike(stock, copy.deepcopy(patch(model)), **batch())
    assert all(each.grad is None for each in model.parameters())
    assert unpatch(model).forward is forward and traces_of(model) == before


def test_through_a_compiled_wrapper(accelerator):
    stock = build()
    compiled = torch.compile(accelerator.prepare(copy.deepcopy(stock)), backend="eager")
    inputs = {**batch(), "use_cache": False}
    assert compiled(**inputs).logits.shape == (2, 9, CLASSES)
    duplicate = copy.deepcopy(patch(compiled))
    assert_trains_alike(accelerator.prepare(stock), duplicate, 0.03, **inputs)
    assert all(each.grad is None for each in compiled.parameters())
    assert compiled(**inputs)[1] is None
    assert unpatch(compiled)(**inputs).logits.shape == (2, 9, CLASSES)


def test_a_shallow_copy_with_compiled_parts():
    stock = build()
    model = accelerate.utils.compile_regions(patch(copy.deepcopy(stock)), backend="eager")
    assert_trains_alike(stock, model, **batch(), use_cache=False)


def test_pickles_name_only_the_public_module():
    model = patch(build())
    stream = pickle.dumps((model, model(**batch(), use_cache=False)), protocol=2)
    names = {name for code, name, _ in pickletools.genops(stream) if code.name == "GLOBAL"}
    assert {name for name in names if "fusedops" in name} == {
        f"fusedops.transformers {name}"
        for name in ("_CausalPatch", "_Bypassed", "_divert", "_output")
    }
