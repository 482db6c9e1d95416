"""Every private part of PyTorch that is used here, and what happens if a release drops it.

Where there is a safe way without one, that is taken. Else its use raises an error that names it.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(path: str) -> Any:
    owner: Any = torch
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _lacks(path: str) -> str:
    return f"PyTorch {torch.__version__} has no torch.{path}"


def _refuse(path: str, *_: Any) -> NoReturn:
    raise RuntimeError(f"{_lacks(path)}: expected an earlier PyTorch, or a later fusedops")


def _needed(path: str) -> Any:
    return _find(path) or partial(_refuse, path)


def _question(path: str, cautious_answer: bool) -> Any:
    """One that decides whether a call may skip the dispatcher. Without it, none does."""
    found = _find(path)
    if found is None:
        warnings.warn(
            f"{_lacks(path)}: fusedops' calls all take the dispatcher, which is slower, and "
            "fusedops.enable() has no effect",
            stacklevel=2,
        )
    return found or (lambda *_: cautious_answer)


are_transforms_active: Callable[[], bool] = _needed("_C._are_functorch_transforms_active")
# torch.jit is on its way out. Once no sign of its tracer is left, there is no trace to notice.
_has_tracer = any(map(_find, ["_C._is_tracing", "_C.TracingState", "jit.trace", "jit.is_tracing"]))
# One that answers true, or raises, means that someone must see each operator.
INTERCEPTORS = (
    _question("_C._len_torch_dispatch_stack", True),
    _question("_C._is_torch_function_mode_enabled", True),
    are_transforms_active,
    *([_question("_C._is_tracing", True)] if _has_tracer else []),
)
has_storage: Callable[[Tensor], bool] = _question("_C._has_storage", False)
current_cuda_device = _find("_C._cuda_getDevice") or torch.cuda.current_device
# Without it, PyTorch's own error says that is_grads_batched can't take an operator.
is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor") or (lambda _: False)
# Without it, a FlopCounterMode made before the first call on a tensor misses our products.
dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack") or list

# For C, which reads the level without a call, and takes the long way if it is missing.
FORWARD_AD_GLOBALS, FORWARD_LEVEL_NAME = vars(forward_ad), "_current_level"


def is_forward_mode() -> bool:
    if not hasattr(forward_ad, "_current_level"):
        _refuse("autograd.forward_ad._current_level")
    return forward_ad._current_level >= 0


_transforms = _needed("_C._functorch.get_interpreter_stack")
_GRAD = "_C._functorch.TransformType.Grad"
_grad_transform = _find(_GRAD)


def is_under_grad_transform() -> bool:
    if _grad_transform is None:
        _refuse(_GRAD)
    return any(each.key() == _grad_transform for each in _transforms() or [])


def without_default_device() -> AbstractContextManager[Any]:
    """Lifts torch.set_default_device's mode, if no other is on. Without these names, it stays."""
    modes: list[Any] = (_find("overrides._get_current_function_mode_stack") or list)()
    default_device = _find("utils._device.DeviceContext")
    lifts = modes and all(type(each) is default_device for each in modes)
    return ((lifts and _find("_C.DisableTorchFunction")) or nullcontext)()


# Inside a subclass's __torch_function__, it lets tensors act as plain ones.
without_subclasses = _needed("_C.DisableTorchFunctionSubclass")
# The attribute by which FSDP warns of a view, which any instance of a subclass is.
BASE_OF_VIEW = "_base"


def has_saved_tensor_hooks() -> bool:
    """As under checkpointing or offloading. Without this name, yes."""
    top = _find("_C._autograd._top_saved_tensors_default_hooks")
    return top is None or top(True) is not None


def is_exporting() -> bool:
    # In PyTorch 2.11, is_exporting() is also true under torch.compile.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def empty_strided(device: str) -> Callable[..., Any]:
    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # What torch.compile's generated code allocates with: the same memory in a third of the time.
    return _find(f"_C._dynamo.guards._empty_strided_{device}") or public


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python wrapper, which only looks for torch.func."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# Two methods of `ctx` without their Python, which only sets these. Without them, the methods.
save_tensors = _find("_C._FunctionBase.to_save.__set__") or (
    lambda ctx, tensors: ctx.save_for_backward(*tensors)
)
set_materialize_grads = (
    _find("_C._FunctionBase.materialize_grads.__set__")
    or torch.autograd.function.FunctionCtx.set_materialize_grads
)


def unwrap_backward(function: type[torch.autograd.Function]) -> None:
    """The engine skips the wrapper that only looks for `vjp`. Without this name, it stays."""
    node = getattr(function, "_backward_cls", None)
    if node is not None:
        node.apply = function.backward


def unregister(library: torch.library.Library) -> None:
    """Without this method, its kernels go when its last reference does."""
    if hasattr(library, "_destroy"):
        library._destroy()


def process_group(name: str) -> Any:
    """Operators take a group by its name, as PyTorch's own functional collectives do."""
    return _needed("distributed.distributed_c10d._resolve_process_group")(name)


_MODE = "utils._python_dispatch.TorchDispatchMode"
DispatchMode: Any = _find(_MODE) or type("Missing", (), {"__init__": lambda _: _refuse(_MODE)})


def declared_arguments(operator: Any) -> Any:
    """Those in the schema of an operator that a mode was handed."""
    if isinstance(operator, _find("_ops.HigherOrderOperator") or ()):
        return []
    if not hasattr(operator, "_schema"):
        _refuse("_ops.OpOverload._schema")
    return operator._schema.arguments


def uncompiled(module: Any) -> Any:
    """The module inside torch.compile's wrapper. Without this name, the wrapper itself."""
    return getattr(module, "_orig_mod", module)


def never_graph_inputs(*subclasses: type) -> None:
    """torch.compile leaves their instances outside a graph. Without this name, it fails on them."""
    untraced = _find("_dynamo.config.nontraceable_tensor_subclasses")
    if untraced is not None:
        untraced.update(subclasses)


def module_hooks(module: torch.nn.Module, kind: str) -> dict[int, Any]:
    """`kind` is "forward", "forward_pre", "backward" or "backward_pre"."""
    hooks: dict[int, Any] | None = getattr(module, f"_{kind}_hooks", None)
    if hooks is None:
        _refuse(f"nn.Module._{kind}_hooks")
    return hooks
