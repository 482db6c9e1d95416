"""Tensors that put a head's product off until a model asks for the cross-entropy of its logits.

A head is handed its input as `Hidden`. Its `linear` then gives `Logits`, which hold a formula and
no values. Whatever the head's adapters and hooks and the model do to them changes the formula, or
is refused. So nothing needs to be known about a family, and no loss can come out wrong.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops._torch.base import private

from .formula import Formula
from .fused_call import FusedCall, current
from .operations import ARITHMETIC, followed
from .output import WHY

# What describes a tensor, or ties it into backward, is the empty tensor's own business.
_UNCHANGED = {
    *("dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse"),
    *("is_floating_point", "is_complex", "is_contiguous", "element_size", "get_device"),
    *("requires_grad", "grad_fn", "is_leaf", "register_hook", "numel", "__hash__"),
}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "radd": "add", "rmul": "mul"}
_IN_PLACE = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "idiv": "div_"}


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "a function")
    return function.__self__.__name__ if name == "__get__" else name


def _on_hidden(kind: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    call, kwargs = current.call, kwargs or {}
    if any([issubclass(each, Logits) for each in types]):
        return _on_logits(kind, function, types, args, kwargs)
    if _name_of(function) == private.BASE_OF_VIEW:
        return None
    with private.without_subclasses():
        if call is not None and function is torch.nn.functional.linear:
            logits = _linear(call, *args, **kwargs)
            if logits is not None:
                return logits
        result = function(*args, **kwargs)
        # Outside a call, it is one that a hook has kept.
        is_marked = call is not None and type(result) is Tensor
        return result.as_subclass(kind) if is_marked else result


def _on_logits(_kind: Any, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name, kwargs = _name_of(function), kwargs or {}
    with private.without_subclasses():
        if name in _UNCHANGED:
            return function(*args, **kwargs)
        if name == private.BASE_OF_VIEW:
            return None
        if name in ("shape", "size", "ndim", "dim"):
            return _measure(name, _shown_shape(args[0].formula), *args[1:], **kwargs)
        if name == "__repr__":
            return f"Logits(shape={list(_shown_shape(args[0].formula))})  # {WHY}"
        return _apply(name, function, args, kwargs)


_outside_graphs = partial(
    torch.compiler.disable,
    reason="fusedops.transformers.patch runs the loss outside the graph if the model uses "
    "nn.CrossEntropyLoss or its head has hooks",
)


class Hidden(Tensor):
    """A head's input, and what the head makes of it on the way to the logits."""

    __torch_function__: Any = classmethod(_outside_graphs(_on_hidden))


class Logits(Tensor):
    """An empty tensor of the logits' dtype and device, which answers with their shape."""

    formula: Formula
    call: FusedCall
    writes: int  # the call's count of in-place changes, when this was last right

    __torch_function__: Any = classmethod(_outside_graphs(_on_logits))


class _TracedHidden(Hidden):
    """This and the next are the ones that torch.compile makes and follows within one graph."""

    __torch_function__: Any = classmethod(_on_hidden)


class _TracedLogits(Logits):
    __torch_function__: Any = classmethod(_on_logits)


# As a graph's input, a tensor must have the shape that it says it has.
private.never_graph_inputs(Hidden, Logits, _TracedHidden, _TracedLogits)


@_outside_graphs  # type: ignore[untyped-decorator]
def _untraced_hidden(input: Tensor) -> Tensor:
    return input.as_subclass(Hidden)


def as_hidden(call: FusedCall, input: Tensor) -> Any:
    call.has_reached_head = True
    if isinstance(input, Hidden):  # a head within a head
        return input
    if type(input) is not Tensor:
        raise call.refusal(f"its head's input is a {type(input).__name__}: expected a plain tensor")
    if call.is_traceable and torch.compiler.is_compiling():
        return input.as_subclass(_TracedHidden)
    return _untraced_hidden(input)


def _shown_shape(formula: Formula) -> torch.Size:
    shape = formula.shape()
    return torch.Size((shape[0], shape[2], shape[1]) if formula.is_transposed else shape)


def _measure(name: str, shape: torch.Size, dim: int | None = None) -> Any:
    if name in ("ndim", "dim"):
        return len(shape)
    return shape if dim is None else shape[dim]


def _plain(value: Any) -> Any:
    return value.view_as(value) if isinstance(value, (Hidden, Logits)) else value


def _logits(call: FusedCall, empty: Tensor, formula: Formula) -> Logits:
    logits = empty.as_subclass(_TracedLogits if torch.compiler.is_compiling() else Logits)
    logits.formula, logits.call, logits.writes = formula, call, call.writes
    return logits


class _Tie(torch.autograd.Function):
    """Makes backward pass through a head's output before it reaches the head's operands.

    That is where FSDP and its kin learn that the head's backward has begun.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any) -> Any:
        copies = [None if each is None else each.clone() for each in (input, weight, bias)]
        frozen = [
            copy
            for copy, is_needed in zip(copies, ctx.needs_input_grad, strict=True)
            if copy is not None and not is_needed
        ]
        ctx.mark_non_differentiable(*frozen)
        ctx.set_materialize_grads(False)
        return input.new_empty(0), *copies

    @staticmethod
    def backward(ctx: Any, _of_empty: Any, *gradients: Any) -> Any:
        return gradients


def _linear(call: FusedCall, input: Tensor, weight: Tensor, bias: Any = None) -> Logits | None:
    """None for a layer that is not the last, such as an adapter's first."""
    if weight.ndim != 2 or weight.shape[0] not in call.classes:
        return None
    input, weight, bias = _plain(input), _plain(weight), _plain(bias)
    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.is_meta:
        raise call.refusal(
            "its head's weight is split, quantised or not loaded: expected a plain tensor"
        )
    _check_grad_mode(call)
    is_autocast = torch.is_autocast_enabled(input.device.type) and weight.dtype != torch.float64
    dtype = torch.get_autocast_dtype(input.device.type) if is_autocast else weight.dtype
    empty = input.new_empty(0)
    if call.may_lose_weight:
        empty, input, weight, bias = _Tie.apply(input, weight, bias)
    call.products += 1
    return _logits(call, empty.to(dtype), Formula((input,), (weight,), bias, dtype, is_autocast))


def _check_grad_mode(call: FusedCall) -> None:
    if torch.is_grad_enabled() != call.has_gradients:
        raise call.refusal("it turns gradients on or off for its logits")


def _apply(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = current.call
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Logits)]
    if call is None or any([each.call is not call for each in operands]):
        raise RuntimeError(WHY)
    if any([each.writes != call.writes for each in operands]):
        raise call.refusal("it changes the logits in place, and then reads another view of them")
    if operands:
        _check_grad_mode(call)
    name = name.removeprefix("__").removesuffix("__")
    name = _IN_PLACE.get(name, _SYNONYMS.get(name, name))
    if name == "cross_entropy":
        return _cross_entropy(call, *args, **kwargs)
    if name in _CASTS and not isinstance(args[0], Logits):  # they only lend their dtype
        return function(*[_plain(each) for each in args], **kwargs)
    if name in ("add", "mul") and len(args) == 2 and not isinstance(args[0], Logits):
        args = args[1], args[0]
    is_in_place = name.endswith("_")
    if args and isinstance(args[0], Logits):
        empty, formula = _changed(name.removesuffix("_"), function, args[0], args[1:], kwargs)
        if formula is not None and not is_in_place:
            return _logits(call, empty, formula)
        if formula is not None:
            call.writes += 1
            args[0].formula, args[0].writes = formula, call.writes
            call.tie(empty)
            return args[0]
    if call.losses:
        raise call.refusal(f"it has a further term or output that needs the logits, for {name}")
    raise call.refusal(f"it applies {name} to the logits, which is more than a scale and a cap")


def _changed(
    name: str, function: Any, logits: Logits, args: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Formula | None]:
    """The result's empty tensor, which tracks its dtype, device and hooks, and its formula."""
    empty, formula = _plain(logits), logits.formula
    if name in _CASTS:
        empty = function(empty, *[_plain(each) for each in args], **kwargs)
        return empty, formula if isinstance(empty, Tensor) and empty.is_floating_point() else None
    if name == "detach":
        return empty.detach(), formula.detached()
    if args and isinstance(args[0], Logits):
        return empty + _plain(args[0]), followed(name, function, formula, [args[0].formula], kwargs)
    if name in ARITHMETIC and args and isinstance(args[0], Tensor) and args[0].ndim:
        empty = empty.to(torch.promote_types(empty.dtype, args[0].dtype))
    return empty, followed(name, function, formula, [_plain(each) for each in args], kwargs)


def _cross_entropy(
    call: FusedCall,
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if target.is_floating_point() or not isinstance(input, Logits):
        raise call.refusal("its loss has probabilities as targets: expected classes")
    has_classes_second = input.formula.is_transposed or len(input.formula.shape()) <= 2
    if not has_classes_second or size_average is not None or reduce is not None:
        raise call.refusal("its loss is not a plain cross-entropy over the head's classes")
    empty = _plain(input)
    call.tie(empty)
    asked = {
        "weight": weight,
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    loss = call.loss(input.formula, target, asked)
    is_widened = torch.is_autocast_enabled(empty.device.type) and empty.dtype != torch.float64
    return loss.to(empty.device, torch.float32 if is_widened else empty.dtype)
