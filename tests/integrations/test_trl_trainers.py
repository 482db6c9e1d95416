"""TRL's real trainers on tiny models, on their own head and on fusedops."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from causal_models import CLASSES, accelerating, build, transformers
from linear_oracle import distance

import fusedops

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
ROOT = Path(__file__).parents[2]
STEPS = 2
WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, CLASSES))]


@pytest.fixture(autouse=True)
def isolated():
    # TRL sends no telemetry under CI. Trainer leaves settings in the environment and in accelerate.
    with mock.patch.dict(os.environ, CI="1"), accelerating():
        yield
    fusedops.trl.disable()


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w3")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def dataset(kind):
    def text(seed):  # of uneven lengths, so that there is padding, and easy to predict in part
        return "".join(f" {WORDS[3 + (seed * 7 + i // 2) % 90]} " for i in range(3 + seed % 5))

    columns = {
        "SFT": lambda i: {"completion": text(i + 11)},
        "DPO": lambda i: {"chosen": text(i + 11), "rejected": text(i + 23)},
        "Reward": lambda i: {"chosen": text(i + 11), "rejected": text(i + 23)},
        "KTO": lambda i: {"completion": text(i + 11), "label": i % 2 == 0},
    }.get(kind, lambda i: {})
    return datasets.Dataset.from_list([{"prompt": text(i), **columns(i)} for i in range(8)])


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, *_, model, **__):
        found = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        self.steps.append(torch.cat(found))


def trainer_of(kind, folder, device="cpu", family="qwen3", lora=None, arguments=None, **options):
    transformers.trainer_utils.set_seed(0)
    # Saved, because a trainer loads its reference model by name.
    build(family, initializer_range=0.2).save_pretrained(folder / "model")
    arguments = dict(arguments or {})
    if kind in ("GRPO", "RLOO"):
        options = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.7, **options}
        arguments["reward_funcs"] = reward
    if kind == "Distillation":
        options = {"max_completion_length": 5, "temperature": 0.7, **options}
        build(family, initializer_range=0.3).save_pretrained(folder / "teacher")
        arguments["teacher_model"] = str(folder / "teacher")
        options["teacher_model_init_kwargs"] = {"device_map": None, "dtype": "float32"}
    if lora is not None:
        arguments["peft_config"] = pytest.importorskip("peft").LoraConfig(
            target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **lora
        )
    options = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 8,
        "learning_rate": 0.05,
        "optim": "sgd",  # Adam would blow up the rounding errors of gradients near 0
        "bf16": False,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"device_map": None, "dtype": torch.float32},
        **options,
    }
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    config = getattr(trl, f"{kind}Config")(str(folder), use_cpu=device == "cpu", **quiet, **options)
    return getattr(trl, f"{kind}Trainer")(
        model=str(folder / "model"),
        args=config,
        train_dataset=dataset(kind),
        eval_dataset=dataset(kind),
        processing_class=tokenizer(),
        **arguments,
    )


def history_of(trainer):
    """What is logged, but for times, and each step's gradients."""
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    trainer.evaluate()
    logged = {
        f"{name} in entry {number}": value
        for number, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if "time" not in name and "second" not in name
    }
    return logged, gradients.steps


def assert_same_history(ours, theirs, tolerance=2e-4):
    # Rewards and KL terms are differences of log-probabilities, which may all but cancel.
    assert ours[0] == pytest.approx(theirs[0], rel=tolerance, abs=tolerance / 4, nan_ok=True)
    assert len(ours[1]) == STEPS
    for found, wanted in zip(ours[1], theirs[1], strict=True):
        assert distance(found, wanted) < tolerance * wanted.norm()


@contextlib.contextmanager
def fused_throughout():
    fusedops.trl.enable()
    with (
        mock.patch.object(trl.kernels.ChunkedLogProbFunction, "apply", side_effect=AssertionError),
        mock.patch(
            "trl.kernels.chunked_divergence.ChunkedDivergenceFunction.apply",
            side_effect=AssertionError,
        ),
    ):
        yield
    status = fusedops.trl.status()
    assert status.patched and status.fused_calls > STEPS and status.unfused_calls == 0


SET_UPS = {
    "SFT": ("SFT", {"gradient_accumulation_steps": 2}),
    "SFT with a cap and DFT": ("SFT", {"family": "gemma2", "loss_type": "dft"}),
    "SFT with experts": ("SFT", {"family": "mixtral", "gradient_checkpointing": True}),
    "SFT with LoRA": ("SFT", {"lora": {}}),
    "SFT with a saved head": ("SFT", {"family": "phi", "lora": {"modules_to_save": ["lm_head"]}}),
    "DPO with weights": ("DPO", {"family": "cohere", "use_weighting": True}),
    "DPO with LoRA": ("DPO", {"lora": {}}),
    "KTO": ("KTO", {}),
    "GRPO with a cap and a bonus": ("GRPO", {"family": "gemma2", "beta": 0.1, "entropy_coef": 0.2}),
    "GRPO with LoRA": ("GRPO", {"lora": {}, "num_iterations": 2}),
    "RLOO": ("RLOO", {}),
    "Distillation": ("Distillation", {"beta": 1.0}),
    "Distillation with a cap": ("Distillation", {"family": "gemma2", "beta": 0.5}),
    "Distillation with LoRA": ("Distillation", {"family": "phi", "lora": {}, "beta": 0.0}),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_the_same_losses_gradients_and_metrics(real_device, tmp_path, name):
    kind, options = SET_UPS[name]
    theirs = history_of(trainer_of(kind, tmp_path, real_device, **options))
    trainer = trainer_of(kind, tmp_path, real_device, **options)
    with fused_throughout():
        assert_same_history(history_of(trainer), theirs)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "LoRA"])
def test_mixed_precision(real_device, tmp_path, lora):
    options = {"bf16": True, "lora": lora}
    theirs = history_of(trainer_of("SFT", tmp_path, real_device, **options))
    with fused_throughout():
        ours = history_of(trainer_of("SFT", tmp_path, real_device, **options))
    # TRL rounds its logits to bf16, so one token's near tie may go the other way.
    for name in [each for each in theirs[0] if "accuracy" in each]:
        assert ours[0].pop(name) == pytest.approx(theirs[0].pop(name), abs=1 / 16)
    assert_same_history(ours, theirs, tolerance=0.03)


@pytest.mark.parametrize("patched", ["before the trainer", "after it"])
@pytest.mark.filterwarnings("ignore:fusedops.transformers.patch has had no effect")
def test_beside_the_patch(tmp_path, patched):
    theirs, add_head = history_of(trainer_of("SFT", tmp_path)), trl.trainer.utils.add_fused_lm_head

    def patch_first(model, **options):
        add_head(fusedops.transformers.patch(model), **options)

    if patched == "after it":
        trainer = trainer_of("SFT", tmp_path)
        fusedops.transformers.patch(trainer.model)
    else:
        with mock.patch("trl.trainer.sft_trainer.add_fused_lm_head", patch_first):
            trainer = trainer_of("SFT", tmp_path)
    with fused_throughout():
        assert_same_history(history_of(trainer), theirs)


def loss_from_logits(output, labels, num_items_in_batch=None):
    return torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])


def own_step(model, inputs, num_items_in_batch=None):
    (loss := model(**inputs).loss).backward()
    return loss.detach()


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("label_smoothing_factor", {"label_smoothing_factor": 0.1}),
        ("compute_loss_func", {"arguments": {"compute_loss_func": loss_from_logits}}),
        ("SFTTrainer makes its loss without", {}),
    ],
)
def test_a_loss_that_goes_round_the_head_warns_once(tmp_path, cause, options):
    trainer = trainer_of("SFT", tmp_path, **options)
    if not options:
        trainer.training_step = own_step
    step = trainer.training_step
    fusedops.trl.enable()
    with pytest.warns(UserWarning, match=cause) as caught:
        trainer.train()
    assert sum("fusedops" in str(each.message) for each in caught) == 1
    status = fusedops.trl.status()
    assert status.unfused_calls == STEPS and cause in status.reason
    assert trainer.training_step == step


def test_a_reward_model_has_no_head_to_warn_of(tmp_path):
    trainer = trainer_of("Reward", tmp_path)
    fusedops.trl.enable()
    assert trainer.train().global_step == STEPS
    assert fusedops.trl.status() == (True, 0, 0, None)


def test_enable_before_trl_is_imported(tmp_path):
    program = f"""
import sys, pathlib, fusedops
assert not fusedops.trl.status().patched and "trl" not in sys.modules
fusedops.trl.enable()
from test_trl_trainers import trainer_of
trainer_of("SFT", pathlib.Path({str(tmp_path)!r})).train()
assert fusedops.trl.status() == (True, {STEPS}, 0, None)
"""
    paths = [ROOT, ROOT / "tests/support", Path(__file__).parent, *sys.path]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=300)
