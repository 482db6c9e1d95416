"""patch's options, its status and its warning, alone and under Trainer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from causal_models import (
    CLASSES,
    assert_trains_alike,
    batch,
    build,
    build_other,
    pickled,
    step,
    transformers,
)
from torch.utils.flop_counter import FlopCounterMode

from fusedops._integrations.huggingface import fused_call, skipping
from fusedops.transformers import patch, status, unpatch


def trainer_of(model, folder, **more):
    pytest.importorskip("accelerate")
    rows = [dict(zip(batch(), row, strict=True)) for row in zip(*batch().values(), strict=True)] * 2
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=2,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        **more,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def test_trainer_accumulates_gradients_alike(tmp_path):
    stock = build()
    trainers = [trainer_of(model, tmp_path) for model in (patch(copy.deepcopy(stock)), stock)]
    ours, theirs = (trainer.train().training_loss for trainer in trainers)
    assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = (trainer.predict(trainer.eval_dataset).predictions for trainer in trainers)
    assert ours.shape == theirs.shape == (4, 9, CLASSES)


@pytest.mark.parametrize("make", [build, lambda: build_other("t5")[0]], ids=["llama", "t5"])
def test_trainer_evaluates_without_logits(tmp_path, make):
    stock = make()
    model = patch(copy.deepcopy(stock), evaluation=True)
    ours, theirs = (trainer_of(each, tmp_path).evaluate()["eval_loss"] for each in (model, stock))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert status(model) == (True, 1, 0, None)
    assert model(**batch()).logits is None
    ours, theirs = (
        each.generate(batch()["input_ids"], max_new_tokens=2) for each in (model, stock)
    )
    assert ours.equal(theirs)


def test_trainers_own_smoothing_warns_once_and_the_remedy_gives_its_loss(tmp_path):
    stock = build()
    model, remedied = patch(copy.deepcopy(stock)), patch(stock, label_smoothing=0.2)
    with pytest.warns(UserWarning, match=r"no effect.*patch\(model, label_smoothing=") as caught:
        theirs = trainer_of(model, tmp_path, label_smoothing_factor=0.2).train().training_loss
    assert len(caught) == 1 and status(model)[:3] == (True, 0, 4)
    assert trainer_of(remedied, tmp_path).train().training_loss == pytest.approx(theirs, rel=1e-5)
    assert status(remedied) == (True, 4, 0, None)


@pytest.mark.parametrize("family", ["gemma2", "bart"])
def test_smoothing_and_z_loss(real_device, family):
    is_causal = family == "gemma2"
    stock, inputs = (
        (build(family, real_device), batch(real_device))
        if is_causal
        else build_other(family, real_device)
    )
    model = patch(copy.deepcopy(stock), label_smoothing=0.1, z_loss=0.03)
    output, gradients = step(model, **inputs)
    torch.manual_seed(0)
    logits, labels = stock(**inputs).logits.double(), inputs["labels"]
    logits, labels = (logits[:, :-1], labels[:, 1:]) if is_causal else (logits, labels)
    logits, labels = logits[labels >= 0], labels[labels >= 0]
    loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
    loss = loss + 0.03 * logits.logsumexp(-1).square().mean()
    torch.testing.assert_close(output.loss, loss.float(), rtol=1e-5, atol=0)
    wanted = torch.autograd.grad(0.7 * loss, list(stock.parameters()))
    ours, theirs = (torch.cat([each.flatten() for each in some]) for some in (gradients, wanted))
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("evaluation", 1),
        ("label_smoothing", 2.0),
        ("z_loss", "a"),
        ("skip_ignored", "yes"),
        ("max_workspace_bytes", 0.5),
    ],
)
def test_a_bad_option_leaves_the_patch_that_was_there(name, value):
    model = patch(build())
    with pytest.raises((TypeError, RuntimeError), match=f"^{name} is"):
        patch(model, **{name: value})
    assert model(**batch()).logits is None


def test_a_workspace_that_is_too_small_is_refused_at_once():
    with pytest.raises(ValueError, match="max_workspace_bytes"):
        patch(build(), max_workspace_bytes=8)


def test_status_counts_calls_that_train_or_have_labels():
    model, inputs = build(), batch()
    assert status(model) == (False, 0, 0, None)
    assert status(patch(model)) == (True, 0, 0, None)
    model(**inputs)
    model.eval()(inputs["input_ids"])
    assert status(model) == (True, 1, 0, None)
    model(**inputs)
    assert status(model).unfused_calls == 1 and "evaluation=True" in status(model).reason
    model.train()(inputs["input_ids"]).logits.sum().backward()  # no warning: it has been fused
    for duplicate in (copy.deepcopy(model), pickled(model)):
        duplicate(**inputs)
        duplicate.model(inputs["input_ids"])
        assert (status(duplicate).fused_calls, status(duplicate).unfused_calls) == (2, 3)
    assert status(model)[:3] == (True, 1, 2) and "without labels" in status(model).reason
    assert not status(unpatch(model)).patched


def test_status_under_compile_costs_no_second_graph():
    torch.compiler.reset()
    compiled = torch.compile(patch(build(num_hidden_layers=0)), fullgraph=True, backend="aot_eager")
    compiled(**batch(), use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            compiled(**batch(), use_cache=False)
    assert status(compiled) == (True, 4, 0, None)


@pytest.mark.parametrize(
    ("loss_of", "reason"),
    [
        (lambda model: model.eval()(**batch()).loss, r"in eval\(\) mode"),
        (lambda model: model(batch()["input_ids"], return_dict=False)[0].sum(), "without labels"),
        (lambda model: model.model(batch()["input_ids"])[0].sum(), r"fusedops.trl.enable\(\)"),
    ],
)
def test_training_that_is_never_fused_warns_once(loss_of, reason):
    model = patch(build())
    loss = loss_of(model)  # only backward makes it training
    with pytest.warns(UserWarning, match=reason) as caught:
        loss.backward()
        loss_of(model).backward()
    assert len(caught) == 1 and status(model)[:3] == (True, 0, 2)


def test_a_forward_that_sometimes_goes_round_the_head():
    def forward(input_ids, labels, is_own=False):
        if not is_own:
            return usual(input_ids=input_ids, labels=labels)
        return {"loss": (model.model(input_ids)[0] @ model.lm_head.weight.T).mean()}

    model = build()
    usual, model.forward = model.forward, forward
    wanted = model(**batch(), is_own=True)["loss"]
    loss = patch(model)(**batch(), is_own=True)["loss"]
    with pytest.warns(UserWarning, match="its head did not"):
        loss.backward()
    assert loss.equal(wanted) and status(model)[:3] == (True, 0, 1)
    with pytest.raises(ValueError, match="uses only its weight"):  # there would be no smoothing
        patch(model, label_smoothing=0.1)(**batch(), is_own=True)


def with_prompt(device="cpu"):
    inputs = batch(device)
    inputs["labels"][:, :5] = -100
    return inputs


def head_rows(model, inputs):
    """The tokens that the head's products took."""
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    flops = {str(name): n for name, n in counter.get_flop_counts()["Global"].items()}
    return flops["fusedops.linear_tokens"] / (3 * 2 * model.lm_head.weight.numel())


def test_prompts_are_skipped_by_default(real_device):
    stock, inputs = build("phi", real_device), with_prompt(real_device)
    model = patch(copy.deepcopy(stock))
    assert_trains_alike(stock, model, **inputs)
    assert head_rows(model, inputs) == (inputs["labels"] >= 0).sum()
    assert head_rows(patch(model, skip_ignored=False), inputs) == 18


def test_skipping_by_a_count_of_the_labels(monkeypatch):
    """What a card without the fused head does, here on the CPU."""
    monkeypatch.setattr(
        fused_call, "count_ahead", lambda _, labels, limit: skipping.LabelCount(labels)
    )
    stock, inputs = build("phi"), with_prompt()
    model = patch(copy.deepcopy(stock))
    assert_trains_alike(stock, model, **inputs)
    assert_trains_alike(stock, model, **batch())
    assert_trains_alike(stock, model, **inputs, shift_labels=batch()["labels"])
    inputs["labels"][:] = -100
    output, gradients = step(model, **inputs, num_items_in_batch=3)
    assert output.loss == 0 and not any(each.any() for each in gradients)
    _, are_all = skipping.LabelCount([inputs["labels"]]).rows(batch()["labels"].flatten())
    assert not are_all


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_skipping_never_drains_the_queue(dtype):
    def keep_busy(*_):
        torch.cuda._sleep(2_000_000_000)  # about a second
        done.record()

    model, inputs = patch(build("phi", "cuda").to(dtype)), with_prompt("cuda")
    for _ in range(2):
        model(**inputs)
    done = torch.cuda.Event()
    torch.cuda.synchronize()
    model.model.register_forward_hook(keep_busy)
    model(**inputs)
    assert not done.query()
