"""What looking at a model's head shows."""

import inspect
from typing import Any

import torch

from fusedops._torch.base.private import module_hooks


class Refusal(ValueError):
    """The patch would change this model's loss."""


def _is_users(hook: Any) -> bool:
    package = getattr(hook, "__module__", None) or ""
    return not package.startswith(("fusedops.", "torch."))


def refusal(model: Any, cause: str) -> Refusal:
    """It also names what the user added, since the cause may lie there."""
    head, own_loss = model.get_output_embeddings(), vars(model).get("_loss_function")
    if isinstance(head, torch.nn.Module) and any(
        map(_is_users, module_hooks(head, "forward").values())
    ):
        cause += "; its head has hooks"
    if own_loss is not None and _is_users(own_loss):
        cause += f"; its loss function is {getattr(own_loss, '__name__', type(own_loss).__name__)}"
    return Refusal(f"{type(model).__name__} can't be patched exactly: {cause}")


def find_head(model: Any) -> tuple[Any, tuple[Any, ...]]:
    """The output embeddings, and the modules between them and the model."""
    module = model.get_output_embeddings()
    if not isinstance(module, torch.nn.Module):
        raise refusal(model, "it has no output embeddings: expected a language model's head")
    paths = [name for name, each in model.named_modules() if each is module]
    steps = paths[0].split(".") if paths else []
    return module, tuple(model.get_submodule(".".join(steps[:end])) for end in range(1, len(steps)))


def makes_loss_module(model: Any, around: tuple[Any, ...]) -> bool:
    """Whether its code names nn.CrossEntropyLoss, which torch.compile hides from subclasses."""
    kinds = [kind for each in (model, *around) for kind in type(each).__mro__]
    members = [each for kind in kinds for each in vars(kind).values()]
    functions = filter(inspect.isfunction, [*members, vars(model).get("_loss_function")])
    codes = [getattr(inspect.unwrap(each), "__code__", None) for each in functions]
    return any("CrossEntropyLoss" in code.co_names for code in codes if code is not None)


class Head:
    """A model's output embeddings, with the adapters inside them and the modules around them."""

    def __init__(self, module: Any, around: tuple[Any, ...], has_loss_module: bool) -> None:
        self.module, self._around, self._has_loss_module = module, around, has_loss_module

    def _parts(self) -> list[Any]:
        return [*self._around, *self.module.modules()]

    def classes(self) -> tuple[int, int]:
        """As declared and as stored: a weight may have been replaced, or flattened by sharding."""
        declared = [getattr(each, "out_features", 0) for each in self.module.modules()]
        stored = [each.shape[0] for each in self.module.parameters() if each.ndim == 2]
        if declared[0]:  # a layer, whose adapters come after it
            return declared[0], [*stored, 0][0]
        return max(declared), max([0, *stored])

    def may_lose_weight(self) -> bool:
        """Whether a hook may free the weight once the head has run, as FSDP's does."""
        return any([len(module_hooks(each, "forward")) > 0 for each in self._parts()])

    def is_traceable(self) -> bool:
        return not (self._has_loss_module or self.may_lose_weight())

    def has_backward_hooks(self) -> bool:
        kinds = "backward", "backward_pre"
        return any([len(module_hooks(each, kind)) > 0 for each in self._parts() for kind in kinds])

    def why_unused(self) -> str:
        kind = f"{type(self.module).__module__}.{type(self.module).__name__}"
        return (
            f"its logits don't come from a call of linear in its head, a {kind}: the head is "
            "quantised, say, or the model uses only its weight"
        )
