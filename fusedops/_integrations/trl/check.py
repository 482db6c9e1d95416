"""Refuses a TRL whose head is not the one that fusedops stands in for. Its names are private."""

import contextlib
import importlib.util
import inspect
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fusedops._spec.linear import DEFAULT_WORKSPACE_BYTES

from . import divergence
from .hooks import DIVERGENCE, HEAD, Hooks, Trl
from .logprobs import OUTPUTS, PADDING, Call, Scores

TESTED = "1.20"
TOLERANCE = 1e-4
TOKENS, HIDDEN, CLASSES = 8, 8, 13


class _Mismatch(Exception):
    pass


def _fixed(*shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32)


class _Model(torch.nn.Module):
    """As little as TRL takes for a causal language model. Its input is its hidden states."""

    def __init__(self, text_config: Any) -> None:
        super().__init__()
        self.config = SimpleNamespace(get_text_config=lambda: text_config)
        self.model = self.base_model = lambda states, **_: SimpleNamespace(last_hidden_state=states)
        self.head = torch.nn.Module()
        self.head.weight = torch.nn.Parameter(_fixed(CLASSES, HIDDEN, seed=1))
        self.head.bias = torch.nn.Parameter(_fixed(CLASSES, seed=2))

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.head


def _results(utils: Any, softcap: float | None, extras: tuple[str, ...]) -> dict[str, Tensor]:
    """Every result and gradient, through TRL's own call of whichever head is in place."""
    model = _Model(SimpleNamespace(final_logit_softcapping=softcap, logit_scale=0.6))
    utils.add_fused_lm_head(model, temperature=0.7, outputs=OUTPUTS)
    states = _fixed(1, TOKENS, HIDDEN).requires_grad_()
    # The label is the likeliest class at every other place, and the first is a prompt's.
    logits = torch.nn.functional.linear(states, *model.parameters()).roll(1, 1)
    labels = (logits.argmax(-1) + torch.arange(TOKENS) % 2) % CLASSES
    ids = (labels[..., None] + torch.tensor([3, 0, 5, 3, 7])) % CLASSES
    ids[:, ::2, -1], labels[:, 1] = PADDING, -100
    output = model(states, labels=labels, fused_lm_head=True, **dict.fromkeys(extras, ids))

    found = {name: output[name] for name in ("loss", *Scores._fields) if name in output}
    pulled = [each for each in found.values() if each.requires_grad]
    upstream = [_fixed(*each.shape, seed=seed) for seed, each in enumerate(pulled)]
    gradients = torch.autograd.grad(pulled, [states, *model.parameters()], upstream)
    names = [f"gradient of the head's {name}" for name in ("input", "weight", "bias")]
    return found | dict(zip(names, gradients, strict=True))


def _compare(trl: Trl, softcap: float | None, extras: tuple[str, ...]) -> None:
    theirs = _results(trl.utils, softcap, extras)
    hooks = Hooks(trl, DEFAULT_WORKSPACE_BYTES)
    try:
        ours = _results(trl.utils, softcap, extras)
    finally:
        hooks.remove()
    if hooks.status().fused_calls != 1:
        raise _Mismatch(f"its models do not call {HEAD}")
    for name in [*theirs, *ours]:
        is_alike = name in ours and name in theirs and ours[name].shape == theirs[name].shape
        if not is_alike or not ours[name].allclose(theirs[name], TOLERANCE, TOLERANCE):
            raise _Mismatch(f"its {name} differs")


def _distilled(function: Any, beta: float) -> list[Tensor]:
    shapes = (2, 4, HIDDEN), (2, 4, 5), (CLASSES, HIDDEN), (CLASSES, 5), (CLASSES,), (CLASSES,)
    *operands, bias, teacher_bias = [_fixed(*each, seed=seed) for seed, each in enumerate(shapes)]
    leaves = [each.requires_grad_() for each in (*operands[::2], bias)]
    numbers = 0.6, 0.9, 3.0, 4.0, 0.7
    results = function(*operands, _fixed(2, 4) > 0, beta, None, bias, teacher_bias, *numbers)
    return [*results, *torch.autograd.grad(results[0], leaves)]


def _distillation() -> Any:
    """Another TRL's DistillationTrainer is left as it is, and then reported as unfused."""
    name = "trl.trainer.distillation_trainer"
    module = importlib.util.find_spec(name) and importlib.import_module(name)
    theirs = getattr(module, DIVERGENCE, None)
    if theirs is None or tuple(inspect.signature(theirs).parameters) != divergence.Call._fields:
        return None

    def ours(*arguments: Any) -> Any:
        return divergence.losses(divergence.Call(*arguments), DEFAULT_WORKSPACE_BYTES)

    for beta in (0.0, 0.3, 1.0):
        pairs = zip(_distilled(ours, beta), _distilled(theirs, beta), strict=True)
        if not all(found.allclose(wanted, TOLERANCE, TOLERANCE) for found, wanted in pairs):
            return None
    return module


def _checked(trl: Trl) -> Trl:
    parameters = list(inspect.signature(getattr(trl.utils, HEAD).forward).parameters)[1:]
    if parameters != list(Call._fields):
        raise _Mismatch(f"its head takes ({', '.join(parameters)})")
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        # Once ZeRO-3 is configured, this takes every parameter for one of DeepSpeed's.
        mock.patch.object(
            trl.utils, "maybe_gather_lm_head_ctx", lambda *_: contextlib.nullcontext()
        ),
    ):
        _compare(trl, None, ())
        _compare(trl, 3.0, ("score_ids",))
        _compare(trl, 3.0, ("support_ids", "score_ids"))
        return trl._replace(distillation=_distillation())


def checked_trl() -> Trl:
    version = importlib.import_module("trl").__version__
    utils = importlib.import_module("trl.trainer.utils")
    try:
        return _checked(
            Trl(utils, importlib.import_module("trl.trainer.base_trainer")._BaseTrainer)
        )
    except Exception as error:
        cause = error if isinstance(error, _Mismatch) else f"its check raised {error!r}"
        message = f"TRL is {version}, and {cause}: expected a head like TRL {TESTED}'s"
        raise RuntimeError(" ".join(message.split())) from error
