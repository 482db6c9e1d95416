"""Joins a kernel to PyTorch, and sends each call down the cheapest route that is right for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _C

_LIBRARY = torch.library.Library("fusedops", "DEF")


def _under_grad_transform() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or []
    return any(each.key() == torch._C._functorch.TransformType.Grad for each in transforms)


class Operator:
    """All the callables take the schema's arguments, by position.

    `allocate` makes the results, for fake tensors too. `launch` takes them after the arguments and
    fills them. `composed` computes the same from PyTorch's operators. `batched` takes (batch size,
    batch dims, arguments), and returns the results and their batch dims. Without `save` and
    `backward`, derivatives come from `composed`.
    """

    def __init__(
        self,
        schema: str,
        *,
        allocate: Callable[..., Any],
        launch: Callable[..., None],
        composed: Callable[..., Any],
        batched: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self.composed = composed
        self._allocate, self._launch = allocate, launch
        save, backward = save or self._save_all, backward or self._composed_backward

        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.registered = registered = getattr(torch.ops.fusedops, name).default
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, self.run, key)
        torch.library.register_fake(registered, allocate, lib=_LIBRARY)
        torch.library.register_autograd(registered, backward, setup_context=save, lib=_LIBRARY)
        torch.library.register_vmap(
            registered, lambda info, dims, *args: batched(info.batch_size, dims, args), lib=_LIBRARY
        )

        def run_and_save(ctx: Any, *args: Any) -> Any:
            results = self.run(*args)
            save(ctx, args, results)
            return results

        def function(**members: Any) -> Any:
            title = name.title().replace("_", "")
            members["backward"] = staticmethod(backward)
            return type(f"Fused{title}", (torch.autograd.Function,), members)

        # torch.func needs setup_context, but that form binds its signature on every call.
        self._eager = function(forward=staticmethod(run_and_save))
        self._transformable = function(
            forward=staticmethod(lambda *args: registered(*args)),
            setup_context=staticmethod(save),
            generate_vmap_rule=True,
        )

    def run(self, *args: Any) -> Any:
        results = self._allocate(*args)
        self._launch(*args, results)
        return results

    def _save_all(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in inputs])
        ctx.options = [None if isinstance(arg, Tensor) else arg for arg in inputs]

    def _composed_backward(self, ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        args = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.options, strict=True)]
        wanted = {i: args[i] for i, needs in enumerate(ctx.needs_input_grad) if needs}

        def of_wanted(given: dict[int, Tensor]) -> Any:
            return self.composed(*[given.get(i, arg) for i, arg in enumerate(args)])

        pull_back = torch.func.vjp(of_wanted, wanted)[1]
        (gradients,) = pull_back(upstream if len(upstream) > 1 else upstream[0])
        return tuple(gradients.get(i) for i in range(len(args)))

    def __call__(self, *args: Any) -> Any:
        compiling = torch.compiler.is_dynamo_compiling()
        if not compiling:
            tensors = [arg for arg in args if isinstance(arg, Tensor)]
            if _C.is_direct(*tensors):
                if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):
                    return self._eager.apply(*args)
                return self.run(*args)
        if forward_ad._current_level >= 0:
            return self.composed(*args)
        if torch._C._are_functorch_transforms_active():
            if compiling:
                return self.composed(*args)
            if _under_grad_transform():
                return self._transformable.apply(*args)
        return self.registered(*args)
