"""Stands in for a model's `forward`, in a way that survives copies and other people's wrappers.

accelerate, for one, takes a method's function out, wraps it in closures and binds it anew, and no
copy reaches into a closure. So a stand-in holds only a key. It finds the patch, and the forward
that it replaced, on the model that it is called with. One that is still inside a wrapper when its
patch is gone passes calls on.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

Forward = Callable[..., Any]
# On the model: {key: the forward of its own that was replaced}. Without an entry it is the class's.
REPLACED = "_fusedops_replaced"


def replaced_forward(model: Any, key: str) -> Forward:
    replaced = getattr(model, REPLACED, {})
    forward: Forward = replaced[key] if key in replaced else partial(type(model).forward, model)
    return forward


def stand_in(model: Any, key: str) -> Forward:
    """A function to bind to the model, or to any copy of it."""

    def forward(self: Any, /, *args: Any, **keywords: Any) -> Any:
        stock, patch = replaced_forward(self, key), getattr(self, "_fusedops_patch", None)
        if patch is None or key not in patch.keys:
            return stock(*args, **keywords)
        return patch.call(self, stock, args, keywords)

    # Trainer and generate read the signature, to learn what they may pass.
    signature = inspect.signature(replaced_forward(model, key))
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    signature = signature.replace(parameters=[first, *signature.parameters.values()])
    vars(forward).update(__signature__=signature, fusedops_key=key, fusedops_function=forward)
    return forward


def outermost_key(model: Any) -> str | None:
    """The key of `model.forward`, if that is a stand-in."""
    function: Any = getattr(model.forward, "__func__", None)
    # functools.wraps gives a wrapper these attributes too.
    is_ours = function is not None and getattr(function, "fusedops_function", None) is function
    return function.fusedops_key if is_ours else None


def remember(model: Any, key: str, forward: Forward | None) -> None:
    if forward is not None:
        vars(model).setdefault(REPLACED, {})[key] = forward


def put_in(model: Any, key: str, unwrapped_key: str) -> None:
    # Popped, so that it follows the patch in a pickle: see CausalPatch.__setstate__.
    remember(model, key, vars(model).pop("forward", None))
    function = stand_in(model, key)
    if "_original_forward" in vars(model):
        # accelerate has wrapped it for mixed precision, and undoes that by following __wrapped__.
        remember(model, unwrapped_key, model._original_forward)
        vars(function)["__wrapped__"] = stand_in(model, unwrapped_key)
    model.forward = MethodType(function, model)


def take_out(model: Any, keys: tuple[str, ...]) -> None:
    key = outermost_key(model)
    if key not in keys:
        return
    replaced = vars(model).pop(REPLACED, {})
    del model.forward
    if key in replaced:
        model.forward = replaced[key]
    for other, forward in replaced.items():
        if other not in keys:
            remember(model, other, forward)
