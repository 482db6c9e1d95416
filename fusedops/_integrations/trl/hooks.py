"""Puts fusedops into TRL's modules, and keeps count of what is fused and what is not."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

from fusedops._integrations.status import Status

from . import divergence, logprobs

# The private names in trl.trainer.utils that are replaced.
HEAD, DROPS_IGNORED = "_ChunkedLogProbFunction", "_use_triton"
# And the one in trl.trainer.distillation_trainer.
DIVERGENCE = "_chunked_divergence_loss"


class Trl(NamedTuple):
    utils: Any  # the module with the one call of the head that the trainers share
    base_trainer: Any  # the class
    distillation: Any = None  # the module, if it has the function that fusedops stands in for


def _why_logits_were_built(trainer: Any, has_called_head: bool) -> str:
    if has_called_head and callable(trainer.compute_loss_func):
        return "compute_loss_func takes all the logits; leave it out to fuse the loss"
    if has_called_head and trainer.label_smoother is not None:
        return "label_smoothing_factor takes all the logits; set it to 0 to fuse the loss"
    return f"{type(trainer).__name__} makes its loss without the head that TRL's trainers share"


class Hooks:
    """In place from its construction until `remove`. It stands in for TRL's head itself."""

    def __init__(self, trl: Trl, workspace_bytes: int) -> None:
        self._utils, self._workspace_bytes = trl.utils, workspace_bytes
        self._stock_head = getattr(trl.utils, HEAD)
        self._lock = threading.Lock()  # DataParallel calls from several threads
        self._status, self._warned, self._calls_with_gradient = Status(), set[str](), 0

        drops_ignored = getattr(trl.utils, DROPS_IGNORED)
        replacements = [
            (trl.utils, HEAD, self),
            # TRL drops prompts and padding before its head on a GPU only, and after it elsewhere.
            (trl.utils, DROPS_IGNORED, lambda on: on.type == "cpu" or drops_ignored(on)),
            (trl.base_trainer, "train", self._watched_train(trl.base_trainer.train)),
        ]
        if trl.distillation is not None:
            stock = getattr(trl.distillation, DIVERGENCE)
            replacements.append(
                (trl.distillation, DIVERGENCE, functools.partial(self._distil, stock))
            )
        self._undo = contextlib.ExitStack()
        for owner, name, replacement in replacements:
            self._undo.enter_context(mock.patch.object(owner, name, replacement))

    def remove(self) -> None:
        self._undo.close()

    def status(self) -> Status:
        return self._status._replace(patched=getattr(self._utils, HEAD) is self)

    # Traced, the counts would be constants of the graph. TRL's own code breaks it here anyway.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def apply(self, *arguments: Any) -> Any:
        call = logprobs.Call(*arguments)
        return self._run(call, logprobs.obstacle(call), logprobs.scores, self._stock_head.apply)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _distil(self, stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        call = divergence.gathered(divergence.Call(*arguments, **keywords))
        return self._run(call, divergence.obstacle(call), divergence.losses, stock)

    def _run(
        self, call: Any, obstacle: str | None, fused: Callable[..., Any], stock: Callable[..., Any]
    ) -> Any:
        self._calls_with_gradient += torch.is_grad_enabled()
        if obstacle is not None:
            self._count_unfused(obstacle)
            return stock(*call)
        results = fused(call, self._workspace_bytes)
        with self._lock:
            self._status = self._status._replace(fused_calls=self._status.fused_calls + 1)
        return results

    def _count_unfused(self, reason: str) -> None:
        with self._lock:
            count = self._status.unfused_calls + 1
            self._status = self._status._replace(unfused_calls=count, reason=reason)
            is_new = reason not in self._warned
            self._warned.add(reason)
        if is_new:
            warnings.warn(f"TRL's head is not running on fusedops: {reason}", stacklevel=2)

    def _watched_train(self, train: Callable[..., Any]) -> Callable[..., Any]:
        """Some trainers and options go round the head. Only a whole step can show that."""

        @functools.wraps(train)
        def watched(trainer: Any, *args: Any, **keywords: Any) -> Any:
            # On the instance, since a subclass's step need not call its parent's.
            step = functools.partial(self._watched_step, trainer, trainer.training_step)
            with mock.patch.object(trainer, "training_step", step):
                return train(trainer, *args, **keywords)

        return watched

    def _watched_step(self, trainer: Any, step: Any, /, *args: Any, **keywords: Any) -> Any:
        before, calls_with_gradient = self.status(), self._calls_with_gradient
        loss = step(*args, **keywords)
        if self._calls_with_gradient == calls_with_gradient and before.patched:
            head_of = getattr(trainer.model, "get_output_embeddings", None)
            if head_of is not None and head_of() is not None:  # a reward model has none
                self._count_unfused(_why_logits_were_built(trainer, self.status() != before))
        return loss
