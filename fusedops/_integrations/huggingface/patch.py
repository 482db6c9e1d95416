"""Takes a causal language model's hidden states past its head, straight to its loss.

The model's own forward pass runs as always, so auxiliary losses and all its outputs are kept. Only
its head gets no tokens, and its loss function finds them here.
"""

import inspect
import threading
import uuid
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from fusedops._api.tokens import linear_cross_entropy
from fusedops._torch.base.private import module_hooks

from .forward import (
    REPLACED,
    Forward,
    outermost_key,
    put_in,
    remember,
    replaced_forward,
    stand_in,
    take_out,
)
from .output import without_logits
from .probe import Probe, head_fault, restore_loss_function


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


# Pickles name this, and the next two classes, by a module that will not move.
_divert.__module__ = "fusedops.transformers"


def _diverted(stock: Forward, /, *args: Any, **keywords: Any) -> Any:
    outer, _call.hidden = _call.hidden, []
    try:
        return stock(*args, **keywords)
    finally:
        _call.hidden = outer


def _new_keys() -> tuple[str, str]:
    """For a patch's stand-in, and for the one that is left when accelerate unwraps the model."""
    return uuid.uuid4().hex, uuid.uuid4().hex


class _CausalPatch:
    """What a patched model holds as `_fusedops_patch`. It is copied and pickled with the model."""

    __module__ = "fusedops.transformers"

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self._model, self._options, self.keys = model, options, _new_keys()
        names = list(inspect.signature(model.forward).parameters)
        self._labels_at = names.index("labels") if "labels" in names else len(names)

    @staticmethod
    def of(model: Any) -> "_CausalPatch | None":
        installed: _CausalPatch | None = vars(model).get("_fusedops_patch")
        return installed

    def __getstate__(self) -> tuple[Any, ...]:
        key = outermost_key(self._model)
        if key not in self.keys:
            key = self.keys[0] if self.of(self._model) is self else None
        return vars(self), vars(self._model).get(REPLACED), key

    def __setstate__(self, state: Any) -> None:
        """Pickle saves a method as `getattr(model, "forward")`, which must find the stand-in.

        The model is still empty here. The forwards that were replaced are part of this state, so
        they have been looked up already, and its own `forward` comes later.
        """
        attributes, replaced, key = state
        vars(self).update(attributes)
        model = self._model
        if replaced is not None:
            vars(model).setdefault(REPLACED, replaced)
        if key is not None:
            vars(model).setdefault("forward", MethodType(stand_in(model, key), model))

    # A compiled call may get here.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _attach(self, stock: Forward) -> None:
        model = self._model
        probe = Probe(model, stock)
        self._transform = probe.scale_and_softcap()
        self._head, self._stock_loss = probe.head, model.loss_function
        self._own_loss = vars(model).get("_loss_function")
        model.loss_function = self._installed_loss = _Loss(self)
        self._head.register_forward_pre_hook(_divert)
        try:
            probe.compare(partial(_diverted, stock), self._transform["scale"] or 1)
        except BaseException:
            self._detach()
            raise

    def _detach(self) -> None:
        hooks = module_hooks(self._head, "forward_pre")
        for key in [key for key, hook in hooks.items() if hook is _divert]:
            del hooks[key]
        if self._model.loss_function is self._installed_loss:
            restore_loss_function(self._model, self._own_loss)

    def install(self) -> None:
        self._attach(self._model.forward)
        self._model._fusedops_patch = self
        put_in(self._model, *self.keys)

    def remove(self) -> None:
        self._detach()
        del self._model._fusedops_patch
        take_out(self._model, self.keys)

    def call(self, called: Any, stock: Forward, args: Any, keywords: dict[str, Any]) -> Any:
        """`called` is the model, or a shallow copy, as accelerate makes to compile its parts."""
        labels = args[self._labels_at] if len(args) > self._labels_at else keywords.get("labels")
        if labels is None or not called.training:
            return stock(*args, **keywords)
        head = self._model.get_output_embeddings()
        is_same = head is self._head and self._model.loss_function is self._installed_loss
        is_sound = is_same and head_fault(head, own_hooks=1) is None
        if not is_sound or not module_hooks(head, "forward_pre"):
            self._detach()  # the vocabulary was resized, say, or an adapter added
            self._attach(stock)
        return without_logits(_diverted(stock, *args, **keywords), head.weight.shape[0])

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

    __module__ = "fusedops.transformers"

    def __init__(self, patch: _CausalPatch) -> None:
        self._patch = patch

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._patch.loss(*args, **keywords)


class Patch(_CausalPatch):
    """The patch in a pickle from version 0.1.0, where it is `model.forward` too.

    It acts as a bound method.
    """

    __module__ = "fusedops.transformers"

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state, keys=_new_keys())
            remember(self._model, self.keys[0], vars(self).pop("_own_forward"))
        else:
            super().__setstate__(state)

    @property
    def __func__(self) -> Forward:
        return stand_in(self._model, self.keys[0])

    __wrapped__ = __func__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(replaced_forward(self._model, self.keys[0]))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model = self._model
        stock = replaced_forward(model, self.keys[0])
        if getattr(model, "_fusedops_patch", None) is not self:
            return stock(*args, **keywords)
        return self.call(model, stock, args, keywords)
