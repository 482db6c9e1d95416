"""Has a language model's own forward pass run with logits that are never built.

So auxiliary losses and all its outputs are kept. Only its head's input is marked: see deferred.py.
"""

import inspect
import uuid
import warnings
from types import MethodType
from typing import Any

import torch

from fusedops._torch.base.private import dispatch_modes, module_hooks

from . import tally
from .deferred import Logits, as_hidden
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
from .fused_call import FusedCall, current
from .head import Head, find_head, makes_loss_module
from .output import without_logits
from .probe import try_out

_FAKE = "fusedops.transformers.patch leaves a call on fake tensors unfused, with its logits"


def _divert(_head: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if current.call is None or not args:
        return None
    return (as_hidden(current.call, args[0]), *args[1:])


# Pickles name this, and the classes below, by a module that will not move.
_divert.__module__ = "fusedops.transformers"


class _Bypassed:
    """A forward hook on the backbone, for training that goes round the model's forward."""

    __module__ = "fusedops.transformers"

    def __init__(self, counts: Any) -> None:
        self._tally = counts

    def __call__(self, backbone: Any, _args: Any, output: Any) -> None:
        if not current.is_in_forward and backbone.training and torch.is_grad_enabled():
            tally.count(self._tally, tally.BYPASSED, output)


def _run(call: FusedCall | None, stock: Forward, args: Any, keywords: dict[str, Any]) -> Any:
    outer = current.call, current.is_in_forward
    current.call, current.is_in_forward = call, True
    try:
        return stock(*args, **keywords)
    finally:
        current.call, current.is_in_forward = outer


def _is_fake() -> bool:
    modes: list[Any] = [] if torch.compiler.is_dynamo_compiling() else dispatch_modes()
    return any([type(each).__name__ == "FakeTensorMode" for each in modes])


def _new_keys() -> tuple[str, str]:
    """For a patch's stand-in, and for the one that is left when accelerate unwraps the model."""
    return uuid.uuid4().hex, uuid.uuid4().hex


class _CausalPatch:
    """What a patched model holds as `_fusedops_patch`. It is copied and pickled with the model."""

    __module__ = "fusedops.transformers"
    # Pickles from version 0.1.0 lack the first three, and only they have the others.
    _evaluation = False
    _around: tuple[Any, ...] = ()
    _makes_loss_module = False
    _installed_loss = _own_loss = None

    def __init__(self, model: Any, options: dict[str, Any], evaluation: bool) -> None:
        self._model, self._options, self._evaluation = model, options, evaluation
        self.keys, self.tally = _new_keys(), tally.new_tally()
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
        vars(self).update({"tally": tally.new_tally(), **attributes})
        model = self._model
        if replaced is not None:
            vars(model).setdefault(REPLACED, replaced)
        if key is not None:
            vars(model).setdefault("forward", MethodType(stand_in(model, key), model))

    def _unhook(self) -> None:
        """Everywhere, since PEFT wraps a head, and copies it with its hooks."""
        for module in self._model.modules():
            for hooks in (module_hooks(module, "forward_pre"), module_hooks(module, "forward")):
                for key, hook in list(hooks.items()):
                    if hook is _divert or isinstance(hook, _Bypassed):
                        del hooks[key]

    # A compiled call may get here.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hook(self) -> None:
        model = self._model
        self._head, self._around = find_head(model)
        self._makes_loss_module = makes_loss_module(model, self._around)
        self._unhook()
        self._head.register_forward_pre_hook(_divert)
        if model.base_model is not model:
            model.base_model.register_forward_hook(_Bypassed(self.tally))

    def install(self) -> None:
        model = self._model
        self._hook()
        try:
            classes = max(self._head_now().classes())
            try_out(model, classes, lambda inputs: self._fused(model.forward, (), inputs, True))
        except BaseException:
            self._unhook()
            raise
        model._fusedops_patch = self
        put_in(model, *self.keys)

    def remove(self) -> None:
        model = self._model
        self._unhook()
        if self._installed_loss is not None and model.loss_function is self._installed_loss:
            del model._loss_function
            if self._own_loss is not None:
                model.loss_function = self._own_loss
        del model._fusedops_patch
        take_out(model, self.keys)

    def call(self, called: Any, stock: Forward, args: Any, keywords: dict[str, Any]) -> Any:
        """`called` is the model, or a shallow copy, as accelerate makes to compile its parts."""
        labels = args[self._labels_at] if len(args) > self._labels_at else keywords.get("labels")
        if labels is not None and (called.training or self._evaluation):
            if not self._changes_loss() and _is_fake():
                warnings.warn(_FAKE, stacklevel=2)
                return _run(None, stock, args, keywords)
            way, output = self._fused(stock, args, keywords)
            tally.count(self.tally, way, output)
            return output
        output = _run(None, stock, args, keywords)
        if labels is not None or called.training:
            tally.count(self.tally, tally.NO_LABELS if labels is None else tally.EVALUATING, output)
        return output

    def _changes_loss(self) -> bool:
        return bool(self._options.get("label_smoothing") or self._options.get("z_loss"))

    def _head_now(self) -> Head:
        is_hooked = any(
            [hook is _divert for hook in module_hooks(self._head, "forward_pre").values()]
        )
        if self._head is not self._model.get_output_embeddings() or not is_hooked:
            self._hook()  # the vocabulary was resized, say, or an adapter added
        return Head(self._head, self._around, self._makes_loss_module)

    def _fused(
        self, stock: Forward, args: Any, keywords: dict[str, Any], is_trial: bool = False
    ) -> tuple[int, Any]:
        """How the call went, and its output."""
        head = self._head_now()
        labels = [each for name, each in keywords.items() if "labels" in name and each is not None]
        labels += args[self._labels_at : self._labels_at + 1]
        call = FusedCall(self._model, head, self._options, labels)
        if head.has_backward_hooks():
            raise call.refusal("its head has hooks on backward, which would see no gradient")
        output = _run(call, stock, args, keywords)
        if not (call.has_reached_head or is_trial or self._changes_loss()):
            return tally.BYPASSED, output  # by a wrapper with a loss of its own, which stands
        if not call.products:
            raise call.refusal(head.why_unused())
        if not call.losses:
            raise call.refusal("it takes no cross-entropy of its logits")
        return tally.FUSED, without_logits(output, Logits)


class _Loss:
    """The `loss_function` of a model in a pickle from version 0.1.0."""

    __module__ = "fusedops.transformers"

    def __init__(self, patch: Any) -> None:
        self._patch = patch

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return vars(self._patch)["_stock_loss"](*args, **keywords)


class Patch(_CausalPatch):
    """The patch in a pickle from version 0.1.0, where it is `model.forward` too.

    It acts as a bound method.
    """

    __module__ = "fusedops.transformers"

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state, keys=_new_keys(), tally=tally.new_tally())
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
