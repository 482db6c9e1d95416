"""PyTorch's private names are in one file, which copes when any of them is gone."""

import ast
import contextlib
import importlib
import re
from pathlib import Path

import pytest
import torch
from inputs import random
from oracle import check
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops import _C
from fusedops._spec import frameworks as _frameworks
from fusedops._torch import shortcuts
from fusedops._torch.base import hooks, private
from fusedops._torch.base.operator import Operator

PACKAGE = Path(fusedops.__file__).parent
PYTHONS = {"_fields", "_make", "_replace", "_asdict", "_current_frames"}
HUGGING_FACES = {"_loss_function", "_old_forward", "_original_forward", "_BaseTrainer"}
NOT_PYTORCHS = PYTHONS | HUGGING_FACES | set(vars(Operator))
ELSEWHERE = {
    "frameworks.py": {"_dynamo_marked_constant"},  # needed before PyTorch is imported
}


def private_names(source):
    """Those that are imported from PyTorch, or looked up on anything but `self`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            names.update(re.findall(r"['\"](\w+)", "".join(map(ast.unparse, node.args[1:2]))))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            words = re.findall(r"\w+", ast.unparse(node))
            names.update(words if words[1] == "torch" else [])
    return {name for name in names if re.match(r"_(?!_|fusedops)", name)} - NOT_PYTORCHS


def test_no_other_file_uses_a_private_name():
    sample = "import torch._a\nfrom torch.b import _c\nx.y._d()\ngetattr(x, '_e')\nself._f"
    assert private_names(sample) == {"_a", "_c", "_d", "_e"}
    found = {
        path.name: private_names(path.read_text()) - ELSEWHERE.get(path.name, set())
        for path in PACKAGE.rglob("*.py")
        if path != Path(private.__file__)
    }
    assert {name: names for name, names in found.items() if names} == {}


def test_the_constant_mark_is_the_one_that_pytorch_sets():
    marked = torch.compiler.assume_constant_result(lambda: None)
    assert vars(_frameworks._has_torch) == vars(marked) != {}


def rebind():
    importlib.reload(private)
    hooks.bind(**shortcuts.HOOKS)


@contextlib.contextmanager
def loaded_without(path):
    """The name is back for the block, since PyTorch still uses it."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(f"torch.{path}", raising=False)
            rebind()
        yield
    finally:
        rebind()


def gradient_by_transform(x):
    return torch.func.grad(lambda v: fusedops.logsumexp(v, 0))(x)


@pytest.mark.parametrize(
    "name",
    ["_len_torch_dispatch_stack", "_is_torch_function_mode_enabled", "_is_tracing", "_has_storage"],
)
def test_without_a_question_calls_take_the_dispatcher(name):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.name())
            return operator(*args, **(kwargs or {}))

    x, seen = random((3, 5), grad=False), []
    with pytest.warns(UserWarning, match=f"no torch._C.{name}"), loaded_without(f"_C.{name}"):
        assert not _C.is_direct(x)
        check("log_softmax", random((3, 5)), 1)
        with Recorder():
            fusedops.softmax(x, 1)
    assert "fusedops::softmax" in seen and _C.is_direct(x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_trace_is_noticed_without_its_question():
    x = random((3, 5), grad=False)
    with loaded_without("_C._is_tracing"):
        traced = torch.jit.trace(lambda v: fusedops.softmax(v, 1), x * 2)
    torch.testing.assert_close(traced(x), x.softmax(1), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "path",
    [
        "_C._cuda_getDevice",
        "_C._FunctionBase",
        "_C._dynamo.guards._empty_strided_cpu",
        "_C._dynamo.guards._empty_strided_cuda",
        "_C._functorch.is_legacy_batchedtensor",
    ],
)
def test_what_has_a_stand_in(real_device, path):
    x = random(5, torch.float64, real_device)
    with loaded_without(path):
        check("logsumexp", x, 0)
        torch.testing.assert_close(gradient_by_transform(x), x.softmax(0), rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    "path",
    [
        "_C._are_functorch_transforms_active",
        "_C._functorch.get_interpreter_stack",
        "_C._functorch.TransformType",
    ],
)
def test_what_has_none_is_named(path):
    with loaded_without(path), pytest.raises(RuntimeError, match=f"has no torch.{path}"):
        gradient_by_transform(torch.ones(3))


def test_what_is_looked_up_at_each_use_is_named(monkeypatch):
    module = torch.nn.Identity()
    handle = module.register_forward_pre_hook(print)
    assert private.module_hooks(module, "forward_pre") == {handle.id: print}
    del module._forward_pre_hooks
    with pytest.raises(RuntimeError, match=r"has no torch\.nn\.Module\._forward_pre_hooks"):
        private.module_hooks(module, "forward_pre")
    monkeypatch.delattr(torch.distributed.distributed_c10d, "_resolve_process_group")
    with pytest.raises(RuntimeError, match=r"has no torch\..*_resolve_process_group"):
        private.process_group("0")
    monkeypatch.delattr(forward_ad, "_current_level")
    with pytest.raises(RuntimeError, match=r"has no torch\..*_current_level"):
        fusedops.softmax(torch.ones(3), 0)


def test_without_the_export_flag(monkeypatch):
    monkeypatch.delattr(torch.compiler, "_is_exporting_flag", raising=False)
    for answer in (False, True):
        monkeypatch.setattr(torch.compiler, "is_exporting", lambda answer=answer: answer)
        assert private.is_exporting() is answer


def test_without_the_stack_of_modes():
    with TorchDispatchMode() as mode:
        assert private.dispatch_modes() == [mode]
        with loaded_without("utils._python_dispatch._get_current_dispatch_mode_stack"):
            assert private.dispatch_modes() == []


def test_without_modes_or_schemas():
    assert private.DispatchMode is TorchDispatchMode
    with loaded_without("utils._python_dispatch.TorchDispatchMode"):
        subclass = type("Mode", (private.DispatchMode,), {})
        with pytest.raises(RuntimeError, match=r"has no torch\..*TorchDispatchMode"):
            subclass()
    assert private.declared_arguments(torch.ops.aten.neg_.default)[0].alias_info.is_write
    assert private.declared_arguments(torch.ops.higher_order.cond) == []
    with pytest.raises(RuntimeError, match=r"has no torch\..*_schema"):
        private.declared_arguments(object())


def test_uncompiled():
    module = torch.nn.Identity()
    assert private.uncompiled(torch.compile(module, backend="eager")) is module
    assert private.uncompiled(module) is module


def test_without_a_bare_apply(monkeypatch):
    class Function:
        apply = staticmethod(print)

    monkeypatch.setattr(torch.autograd, "Function", Function)
    assert private.bare_apply(Function) is print


def test_without_a_class_of_nodes():
    class Function:
        backward = apply = None

    private.unwrap_backward(Function)
    assert [name for name in vars(Function) if not name.startswith("__")] == ["backward", "apply"]


def test_without_destroy_the_switch_still_turns_off(monkeypatch):
    monkeypatch.delattr(torch.library.Library, "_destroy")
    x = random(3)
    for _ in range(2):
        with fusedops.enabled():
            assert "Fused" in x.softmax(0).grad_fn.name()
        assert "Fused" not in x.softmax(0).grad_fn.name()
