"""Joins a kernel to PyTorch, and sends each call down the cheapest route that is right for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _C

from . import private
from .tensors import needs_gradient

_LIBRARY = torch.library.Library("fusedops", "DEF")


def _present(results: Any) -> tuple[Tensor, ...]:
    listed = results if isinstance(results, tuple) else (results,)
    return tuple([each for each in listed if each is not None])


class Operator:
    """All the callables take the schema's arguments, by position.

    `allocate` makes the results, for fake tensors too. `launch` takes them after the arguments and
    fills them. `composed` computes the same from PyTorch's operators. `batched` takes (batch size,
    batch dims, arguments), and returns the results and their batch dims. Without `save` and
    `backward`, derivatives come from `composed`. `backward` takes (ctx, which arguments need a
    gradient, *upstream). If the schema ends in a list of tensors, at position `list_at`, callers
    and callables see its items as further arguments: autograd.Function does not look into lists.
    """

    def __init__(
        self,
        schema: str,
        *,
        allocate: Callable[..., Any],
        launch: Callable[..., None],
        composed: Callable[..., Any],
        batched: Callable[..., Any] | None = None,
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
        list_at: int | None = None,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self._list_at = list_at
        self.composed = composed
        self._allocate, self._launch = allocate, launch
        save, backward = save or self._save_all, backward or self._composed_backward

        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self._registered = getattr(torch.ops.fusedops, name).default
        returns = schema.rpartition("->")[2]
        self._returns_list = "[]" in returns
        self._returns_tensors = not self._returns_list and "?" not in returns
        self._register(name, batched or self.one_by_one, save, backward)

        def run_and_save(ctx: Any, *args: Any) -> Any:
            results = self.run(*args)
            save(ctx, args, results)
            return results

        def function(**members: Any) -> Any:
            title = name.title().replace("_", "")
            members["backward"] = staticmethod(
                lambda ctx, *upstream: backward(ctx, ctx.needs_input_grad, *upstream)
            )
            return type(f"Fused{title}", (torch.autograd.Function,), members)

        # torch.func needs setup_context, but that form binds its signature on every call.
        self._eager = function(forward=staticmethod(run_and_save))
        self._transformable = function(
            forward=staticmethod(lambda *args: self._dispatch(*args)),
            setup_context=staticmethod(save),
            generate_vmap_rule=True,
        )

    def _spread(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(args) if self._list_at is None else (*args[:-1], *args[-1])

    def _gather(self, args: Sequence[Any]) -> tuple[Any, ...]:
        at = self._list_at
        return tuple(args) if at is None else (*args[:at], list(args[at:]))

    def _register(
        self,
        name: str,
        batched: Callable[..., Any],
        save: Callable[..., None],
        backward: Callable[..., Any],
    ) -> None:
        operator, spread, returns_list = self._registered, self._spread, self._returns_list

        def listed(results: Any) -> Any:
            return list(results) if returns_list else results

        def on_backward(ctx: Any, *upstream: Any) -> Any:
            upstream = upstream[0] if returns_list else upstream
            return self._gather(backward(ctx, spread(ctx.needs_input_grad), *upstream))

        def on_vmap(info: Any, dims: Any, *args: Any) -> Any:
            return tuple(map(listed, batched(info.batch_size, spread(dims), spread(args))))

        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, lambda *args: listed(self.run(*spread(args))), key)
        torch.library.register_fake(
            operator, lambda *args: listed(self._allocate(*spread(args))), lib=_LIBRARY
        )
        torch.library.register_autograd(
            operator,
            on_backward,
            setup_context=lambda ctx, inputs, output: save(ctx, spread(inputs), output),
            lib=_LIBRARY,
        )
        torch.library.register_vmap(operator, on_vmap, lib=_LIBRARY)

    def _dispatch(self, *args: Any) -> Any:
        results = self._registered(*self._gather(args))
        return tuple(results) if isinstance(results, list) else results

    def run(self, *args: Any) -> Any:
        results = self._allocate(*args)
        self._launch(*args, results)
        return results

    def one_by_one(self, size: int, batch_dims: Sequence[Any], args: Sequence[Any]) -> Any:
        """The default for `batched`, for an operator with several results."""
        pairs = list(zip(args, batch_dims, strict=True))
        calls = [
            self(*[arg if dim is None else arg.select(dim, i) for arg, dim in pairs])
            for i in range(size)
        ]
        results = [
            None if each[0] is None else torch.stack(each) for each in zip(*calls, strict=True)
        ]
        return tuple(results), tuple([None if each is None else 0 for each in results])

    def _save_all(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in inputs])
        ctx.options = [None if isinstance(arg, Tensor) else arg for arg in inputs]

    def _composed_backward(
        self, ctx: Any, needs: Sequence[bool], *upstream: Tensor
    ) -> tuple[Tensor | None, ...]:
        args = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.options, strict=True)]
        wanted = {i: args[i] for i, needed in enumerate(needs) if needed}

        def of_wanted(given: dict[int, Tensor]) -> Any:
            return _present(self.composed(*[given.get(i, arg) for i, arg in enumerate(args)]))

        (gradients,) = torch.func.vjp(of_wanted, wanted)[1](_present(upstream))
        return tuple(gradients.get(i) for i in range(len(args)))

    def __call__(self, *args: Any) -> Any:
        compiling = torch.compiler.is_dynamo_compiling()
        if not compiling:
            tensors = [arg for arg in args if isinstance(arg, Tensor)]
            if _C.is_direct(*tensors):
                if needs_gradient(tensors):
                    return self._eager.apply(*args)
                return self.run(*args)
            # is_grads_batched=True loops over the batch, but only over plain tensor results.
            if not self._returns_tensors and any(map(private.is_legacy_batched, tensors)):
                return self.composed(*args)
        if private.is_forward_mode():
            return self.composed(*args)
        if private.are_transforms_active():
            if compiling:
                return self.composed(*args)
            if private.is_under_grad_transform():
                return self._transformable.apply(*args)
        return self._dispatch(*args)
