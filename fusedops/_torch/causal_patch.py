"""Takes a causal language model's hidden states past its head, straight to its loss.

The model's own forward pass runs as always, so auxiliary losses and all its outputs are kept. Only
its head gets no tokens, and its loss function finds them here.
"""

import inspect
import threading
from typing import Any

import torch
from torch import Tensor

from .._tokens import linear_cross_entropy
from .causal_probe import Probe, head_fault, restore_loss_function


class _Call(threading.local):
    """What this thread's forward pass has diverted. None outside a patched call."""

    def __init__(self) -> None:
        self.hidden: list[Tensor] | None = None


_call = _Call()


def _divert(_head: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
    if _call.hidden is None:
        return None
    _call.hidden.append(args[0])
    return (args[0][..., :0, :],)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return (output[0], None, *output[2:])
    return type(output)(**{key: value for key, value in output.items() if key != "logits"})


class Patch:
    """Stands in for `model.forward`. An object, unlike a closure, is copied with its model."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self._model, self._options = model, options
        self._own_forward = vars(model).get("forward")
        self._is_active = False
        names = list(inspect.signature(model.forward).parameters)
        self._labels_at = names.index("labels") if "labels" in names else len(names)

    @staticmethod
    def of(model: Any) -> "Patch | None":
        installed: Patch | None = vars(model).get("_fusedops_patch")
        return installed

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer and generate read it, to learn what they may pass."""
        return inspect.signature(
            self._own_forward or type(self._model).forward.__get__(self._model)
        )

    def _stock(self, *args: Any, **keywords: Any) -> Any:
        if self._own_forward is not None:
            return self._own_forward(*args, **keywords)
        return type(self._model).forward(self._model, *args, **keywords)

    def _attach(self) -> None:
        model = self._model
        probe = Probe(model, self._stock)
        self._transform = probe.scale_and_softcap()
        self._head, self._stock_loss = probe.head, model.loss_function
        self._own_loss = vars(model).get("_loss_function")
        model.loss_function = self._installed_loss = _Loss(self)
        self._head.register_forward_pre_hook(_divert)
        try:
            probe.compare(self._fused, self._transform["scale"] or 1)
        except BaseException:
            self._detach()
            raise

    def _detach(self) -> None:
        hooks = self._head._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is _divert]:
            del hooks[key]
        if self._model.loss_function is self._installed_loss:
            restore_loss_function(self._model, self._own_loss)

    def install(self) -> None:
        self._attach()
        self._model.forward = self._model._fusedops_patch = self
        self._is_active = True

    def remove(self) -> None:
        self._detach()
        model, self._is_active = self._model, False
        del model._fusedops_patch
        # If someone has wrapped this since, it stays in their wrapper and passes calls on.
        if vars(model).get("forward") is self:
            del model.forward
            if self._own_forward is not None:
                model.forward = self._own_forward

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model = self._model
        labels = args[self._labels_at] if len(args) > self._labels_at else keywords.get("labels")
        if labels is None or not (self._is_active and model.training):
            return self._stock(*args, **keywords)
        head = model.get_output_embeddings()
        is_same = head is self._head and model.loss_function is self._installed_loss
        if not is_same or head_fault(head, own_hooks=1) is not None or not head._forward_pre_hooks:
            self._detach()  # the vocabulary was resized, say, or an adapter added
            self._attach()
        return _without_logits(self._fused(*args, **keywords))

    def _fused(self, *args: Any, **keywords: Any) -> Any:
        outer, _call.hidden = _call.hidden, []
        try:
            return self._stock(*args, **keywords)
        finally:
            _call.hidden = outer

    def loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **keywords: Any,
    ) -> Any:
        if not _call.hidden:
            given = logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
            return self._stock_loss(*given, **keywords)
        weight = self._head.weight
        hidden = _call.hidden.pop().to(weight.device)
        if shift_labels is None:
            shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        if shift_labels.numel() == hidden.shape[:-1].numel():
            shift_labels = shift_labels.reshape(hidden.shape[:-1])
        loss = linear_cross_entropy(
            hidden,
            weight,
            shift_labels.to(weight.device),
            linear_bias=self._head.bias,
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            dtype=torch.float32,
            **self._options,
            **self._transform,  # type: ignore[arg-type]
        )
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


class _Loss:
    """A patch's `loss`. A bound method would not keep its identity in a copy of the model."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._patch.loss(*args, **keywords)
