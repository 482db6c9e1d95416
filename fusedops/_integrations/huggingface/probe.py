"""Finds out what a causal language model does between its head and its loss, by running it.

Configurations are no guide to that: each family has names of its own, and some leave them unused.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from fusedops._torch.base.private import module_hooks

from .snapshot import restored

_TOKENS = 8
_TINY, _HUGE = 2.0**-24, 2.0**60  # logits at which a cap is idle, and saturated
_LARGE_SCORE = 25  # the spread of the last check's scores, before any cap


def refusal(model: Any, cause: str) -> ValueError:
    return ValueError(f"{type(model).__name__} can't be patched exactly: {cause}")


def head_fault(head: Any, own_hooks: int = 0) -> str | None:
    """What keeps a head from being `input @ weight.T + bias`, as far as looking at it shows."""
    if head is None:
        return "it has no output embeddings: expected a language model's head"
    if type(head).forward is not torch.nn.Linear.forward:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        return f"its head is a {kind}, such as an adapter or a quantised layer: expected nn.Linear"
    if type(head.weight) not in (Tensor, torch.nn.Parameter) or head.weight.is_meta:
        return "its head's weight is sharded, quantised or offloaded: expected a plain tensor"
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    if sum([len(module_hooks(head, kind)) for kind in kinds]) > own_hooks:
        return "its head has hooks, which would see no logits"
    # accelerate's device_map wraps each forward, only to move tensors.
    if "forward" in vars(head) and not hasattr(head, "_old_forward"):
        return "its head's forward has been replaced"
    return None


@contextmanager
def loss_function_set(model: Any, function: Callable[..., Any]) -> Iterator[None]:
    before = vars(model).get("_loss_function")
    model.loss_function = function
    try:
        yield
    finally:
        restore_loss_function(model, before)


def restore_loss_function(model: Any, before: Any) -> None:
    if before is None:
        del model._loss_function
    else:
        model.loss_function = before


class Probe:
    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self._model, self._forward = model, forward
        self.head = model.get_output_embeddings()
        fault = head_fault(self.head)
        name = getattr(model.loss_function, "__name__", type(model.loss_function).__name__)
        if fault is None and name != "ForCausalLMLoss":
            fault = f"its loss function is {name}: expected ForCausalLMLoss"
        if fault is not None:
            raise refusal(model, fault)
        self._random = torch.Generator().manual_seed(0)
        embeddings = model.get_input_embeddings().weight
        # The ends of a vocabulary hold special tokens.
        count = min(len(embeddings), self.head.out_features)
        ids = torch.randint(
            count // 4, count // 2 + 1, (1, _TOKENS), generator=self._random, device="cpu"
        )
        self._ids = ids.to(embeddings.device)

    def loss_of(self, forward: Callable[..., Any], *hooks: Any) -> Any:
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            stack.enter_context(restored(self._model))
            for module in self._model.modules():  # training mode for the loss alone: no dropout
                module.training = module is self._model
            return forward(input_ids=self._ids, labels=self._ids, use_cache=False)[0]

    def _stand_in_logits(self, like: Tensor) -> Tensor:
        def draw(function: Callable[..., Tensor]) -> Tensor:
            return function(like.shape, generator=self._random, dtype=torch.float64, device="cpu")

        logits = draw(torch.randn) * 2 ** (16 * draw(torch.rand) - 4)
        logits.view(-1)[0], logits.view(-1)[1] = _TINY, _HUGE
        return logits.to(like.device)

    def _logits_before_and_after(self) -> tuple[Tensor, Tensor]:
        before: list[Tensor] = []
        after: list[Tensor] = []

        def replace(_module: Any, _args: Any, logits: Tensor) -> Tensor:
            before.append(self._stand_in_logits(logits))
            return before[-1]

        def record(logits: Tensor, *_args: Any, **_keywords: Any) -> Tensor:
            after.append(logits)
            return logits.new_zeros(())

        with torch.enable_grad(), loss_function_set(self._model, record):
            self.loss_of(self._forward, self.head.register_forward_hook(replace))
        if len(before) != 1:
            raise refusal(self._model, f"it calls its head {len(before)} times: expected once")
        if len(after) != 1:
            raise refusal(self._model, "its loss does not come from one call of loss_function")
        if after[0].shape != before[0].shape:
            raise refusal(self._model, "it slices or reshapes the logits after the head")
        if after[0].requires_grad:
            raise refusal(self._model, "it changes the logits after the head by trained parameters")
        return before[0].flatten(), after[0].flatten().to(before[0])

    def scale_and_softcap(self) -> dict[str, float | None]:
        before, after = self._logits_before_and_after()
        scale, saturated = after[0].item() / _TINY, abs(after[1].item())
        softcap = saturated if 0 < saturated < abs(scale) * _HUGE / 2 else None
        scores = before * scale
        expected = scores if softcap is None else softcap * (scores / softcap).tanh()
        if scale == 0 or not torch.allclose(after, expected, rtol=2e-6, atol=0):
            raise refusal(
                self._model, "it changes the logits after the head by more than a scale and a cap"
            )
        return {"scale": scale, "softcap": softcap}

    @torch.no_grad()
    def compare(self, patched: Callable[..., Any], scale: float) -> None:
        """Both losses, with the hidden states raised until a cap or a term in the logits shows."""
        eps = torch.finfo(torch.float32).eps

        def raised(head: Any, args: tuple[Any, ...]) -> tuple[Tensor]:
            nonlocal eps
            logits = torch.nn.functional.linear(args[0].to(head.weight), head.weight)
            eps = max(eps, torch.finfo(logits.dtype).eps, 2**-12)  # TF32 is somewhere between
            spread = logits.float().std().item() * abs(scale)
            return (args[0] * (min(_LARGE_SCORE / spread, 1024) if spread > 0 else 1),)

        theirs, ours = (
            float(self.loss_of(forward, self.head.register_forward_pre_hook(raised, prepend=True)))
            for forward in (self._forward, patched)
        )
        if not abs(ours - theirs) <= 4 * eps * abs(theirs):
            raise refusal(
                self._model,
                f"its loss is {theirs:.6g} where the patched one is {ours:.6g}, "
                "so it has a further term that needs the logits",
            )
