"""Joins a kernel to PyTorch, and sends each call down the cheapest route that is right for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _C

from . import private
from .signature import Signature
from .tensors import needs_gradient

_LIBRARY = torch.library.Library("fusedops", "DEF")

# Both go by the tensors' names in the schema. A list of tensors has a list of values.
Needs = dict[str, Any]
Gradients = dict[str, Any]


def _present(results: Any) -> tuple[Tensor, ...]:
    listed = results if isinstance(results, tuple) else (results,)
    return tuple([each for each in listed if each is not None])


class Operator:
    """It is called with one record of the type `takes`, as `Signature` describes.

    Its results are a record of the type `returns`, or else one tensor, or a list's as a tuple. The
    schema may lack the record's last fields, which its calls then leave as None.

    allocate(call)                   makes the results, for fake tensors too
    launch(call, results)            fills them
    composed(call)                   computes the same from PyTorch's operators
    batched(size, batch_dims, call)  the results and their batch dims, under vmap
    save(ctx, call, results)
    backward(ctx, needs, upstream)   the Gradients, from one upstream gradient for each result

    Without `batched`, vmap loops. Without the last two, derivatives come from `composed`.
    """

    def __init__(
        self,
        schema: str,
        *,
        takes: Any,
        returns: Any = None,
        allocate: Callable[[Any], Any],
        launch: Callable[[Any, Any], object],
        composed: Callable[[Any], Any],
        batched: Callable[[int, Any, Any], Any] | None = None,
        save: Callable[[Any, Any, Any], None] | None = None,
        backward: Callable[[Any, Needs, Any], Gradients] | None = None,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self.signature, self.composed = Signature(schema, takes), composed
        self._returns, self._allocate, self._launch = returns, allocate, launch
        self._batched = batched or self.one_by_one
        self._save, self._backward = save or self._save_all, backward or self._composed_backward

        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.registered = getattr(torch.ops.fusedops, name).default
        declared = schema.rpartition("->")[2]
        self._count = declared.count("Tensor")
        self._returns_list = "[]" in declared
        self._returns_tensors = not self._returns_list and "?" not in declared
        self._register(name)
        self._make_functions(f"Fused{name.title().replace('_', '')}")

    def results(self, outputs: Any) -> Any:
        """From what PyTorch hands over."""
        if self._returns is not None:
            return self._returns(*outputs)
        return tuple(outputs) if self._returns_list else outputs

    def _outputs(self, results: Any) -> Any:
        if self._returns is not None:
            return tuple(results)[: self._count]
        return list(results) if self._returns_list else results

    def _gradients(
        self, ctx: Any, names: list[str], needs: Sequence[Any], upstream: Sequence[Any]
    ) -> list[Any]:
        """One for each of `names`."""
        is_single = self._returns is None and not self._returns_list
        by_name = dict(zip(names, needs, strict=True))
        found = self._backward(ctx, by_name, upstream[0] if is_single else self.results(upstream))
        return [found.get(name) for name in names]

    def _register(self, name: str) -> None:
        operator, signature, outputs = self.registered, self.signature, self._outputs
        record = signature.record

        def on_backward(ctx: Any, *upstream: Any) -> Any:
            upstream = upstream[0] if self._returns_list else upstream
            needs = signature.padded(ctx.needs_input_grad)
            return tuple(self._gradients(ctx, signature.names, needs, upstream))

        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            self._save(ctx, record(inputs), self.results(output))

        def on_vmap(info: Any, dims: Any, *args: Any) -> Any:
            batch_dims = record(signature.padded(dims))
            return tuple(map(outputs, self._batched(info.batch_size, batch_dims, record(args))))

        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, lambda *args: outputs(self.run(record(args))), key)
        torch.library.register_fake(
            operator, lambda *args: outputs(self._allocate(record(args))), lib=_LIBRARY
        )
        torch.library.register_autograd(
            operator, on_backward, setup_context=setup_context, lib=_LIBRARY
        )
        torch.library.register_vmap(operator, on_vmap, lib=_LIBRARY)

    def _make_functions(self, name: str) -> None:
        """Each takes the call, if it can use that as it is, and then arguments for autograd."""
        signature = self.signature

        def plain(results: Any) -> Any:
            return tuple(results) if isinstance(results, (tuple, list)) else results

        def run_and_save(ctx: Any, call: Any, *_: Any) -> Any:
            results = self.run(call)
            self._save(ctx, call, results)
            return plain(results)

        def dispatch(*inputs: Any) -> Any:
            _, *args = inputs
            return plain(self.registered(*signature.gathered(signature.names, args)))

        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            _, *args = inputs
            self._save(ctx, self._unflat(args), self.results(output))

        def function(names: list[str], **members: Any) -> Any:
            def backward(ctx: Any, *upstream: Any) -> Any:
                _, *needs = ctx.needs_input_grad
                gradients = self._gradients(ctx, names, signature.gathered(names, needs), upstream)
                return None, *signature.spread(gradients)

            members["backward"] = staticmethod(backward)
            return type(name, (torch.autograd.Function,), members)

        eager = function(signature.tensor_names, forward=staticmethod(run_and_save))
        self._apply_directly = private.bare_apply(eager)
        # torch.func needs setup_context, but that form binds its signature on every call.
        self._transformable = function(
            signature.names,
            forward=staticmethod(dispatch),
            setup_context=staticmethod(setup_context),
            generate_vmap_rule=True,
        )

    def run(self, call: Any) -> Any:
        results = self._allocate(call)
        self._launch(call, results)
        return results

    def _flat(self, call: Any) -> Sequence[Any]:
        return self.signature.spread(self.signature.arguments(call))

    def _unflat(self, args: Sequence[Any]) -> Any:
        return self.signature.record(self.signature.gathered(self.signature.names, args))

    def one_by_one(self, size: int, batch_dims: Any, call: Any) -> Any:
        """The default for `batched`, for an operator with several results."""
        pairs = list(zip(self._flat(call), self._flat(batch_dims), strict=True))
        calls = [
            self(self._unflat([arg if dim is None else arg.select(dim, i) for arg, dim in pairs]))
            for i in range(size)
        ]
        results = [
            None if each[0] is None else torch.stack(each) for each in zip(*calls, strict=True)
        ]
        return self.results(results), [None if each is None else 0 for each in results]

    def _save_all(self, ctx: Any, call: Any, _: Any) -> None:
        args = self._flat(call)
        ctx.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in args])
        ctx.options = [None if isinstance(arg, Tensor) else arg for arg in args]

    def _composed_backward(self, ctx: Any, needs: Needs, upstream: Any) -> Gradients:
        signature = self.signature
        args = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.options, strict=True)]
        is_needed = signature.spread([needs.get(name) for name in signature.names])
        wanted = {i: arg for i, arg in enumerate(args) if is_needed[i]}

        def of_wanted(given: dict[int, Tensor]) -> Any:
            call = self._unflat([given.get(i, arg) for i, arg in enumerate(args)])
            return _present(self.composed(call))

        _, pull_back = torch.func.vjp(of_wanted, wanted)  # type: ignore[misc]
        (found,) = pull_back(_present(upstream))
        gradients = signature.gathered(signature.names, [found.get(i) for i in range(len(args))])
        return dict(zip(signature.names, gradients, strict=True))

    def __call__(self, call: Any) -> Any:
        signature, compiling = self.signature, torch.compiler.is_dynamo_compiling()
        if compiling:
            args: Sequence[Any] = signature.traced_arguments(call)
        else:
            args = signature.arguments(call)
            places = signature.tensors(args)
            tensors = [each for each in places if each is not None]
            if _C.is_direct(*tensors):
                if needs_gradient(tensors):
                    return self.results(self._apply_directly(call, *places))
                return self.run(call)
            # is_grads_batched=True loops over the batch, but only over plain tensor results.
            if not self._returns_tensors and any(map(private.is_legacy_batched, tensors)):
                return self.composed(call)
        if private.is_forward_mode():
            return self.composed(call)
        if private.are_transforms_active():
            if compiling:
                return self.composed(call)
            if private.is_under_grad_transform():
                return self.results(self._transformable.apply(None, *signature.spread(args)))
        return self.results(self.registered(*args))
