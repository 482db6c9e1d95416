"""What dir(), help() and repr() show. A new public name falls under these tests by itself."""

import doctest
import inspect
import pkgutil
import subprocess
import sys

import pytest
import torch

import fusedops

SUBMODULES = [each.name for each in pkgutil.iter_modules(fusedops.__path__) if each.name[0] != "_"]
MODULES = [fusedops, *[getattr(fusedops, name) for name in SUBMODULES]]
PUBLIC = [
    pytest.param(module, name, id=f"{module.__name__}.{name}")
    for module in MODULES
    for name in module.__all__
]


def test_dir_lists_the_public_names_and_submodules():
    assert {name for name in dir(fusedops) if name[0] != "_"} == {*fusedops.__all__, *SUBMODULES}


@pytest.mark.parametrize(
    "program",
    [
        "import fusedops; assert 'nn' in dir(fusedops) and 'torch' not in sys.modules",
        "sys.modules['torch'] = None; import fusedops, pydoc; assert 'special' in dir(fusedops);"
        "assert 'logsumexp(input' in pydoc.plain(pydoc.render_doc(fusedops))",
    ],
    ids=["dir imports nothing", "help needs no PyTorch"],
)
def test_in_a_new_process(program):
    subprocess.run([sys.executable, "-c", f"import sys; {program}"], check=True)


@pytest.fixture
def setting(module):
    """What a module's examples take for granted."""
    name = module.__name__.rpartition(".")[2]
    if name in ("transformers", "trl"):
        pytest.importorskip(name)
    if name == "trl":
        fusedops.trl.disable()
    if name == "distributed":
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    if name == "distributed":
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_example(setting, module, name):
    text = inspect.cleandoc(getattr(module, name).__doc__ or "")
    test = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    assert any(example.want for example in test.examples), "give it an example with a result"
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_signature_has_only_names_and_literal_defaults(module, name):
    for each in inspect.signature(getattr(module, name)).parameters.values():
        assert each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        is_literal = isinstance(each.default, (type(None), int, float, str, tuple))
        assert each.default is each.empty or is_literal, each


def test_dim_is_shown_as_required():
    parameters = inspect.signature(fusedops.softmax).parameters
    assert parameters["dim"].default is inspect.Parameter.empty
    x = torch.randn(2, 3)
    assert torch.equal(fusedops.softmax(x, 1, axis=None), fusedops.softmax(x, axis=1))


REQUIRED = {"dim": 1, "in_features": 8, "num_classes": 4}
OPTIONS = {"keepdim": True, "reduction": "sum", "ignore_index": 3, "details": ("argmax",)}
OPTIONS |= {"check_targets": True, "skip_ignored": True, "max_workspace_bytes": 1 << 20}
OPTIONS |= dict.fromkeys(["scale", "softcap", "z_loss", "label_smoothing"], 0.25)
OPTIONS |= dict.fromkeys(["beta", "temperature"], 0.25)


@pytest.mark.parametrize("name", fusedops.nn.__all__)
def test_repr_shows_the_options(name):
    kind = getattr(fusedops.nn, name)
    takes = inspect.signature(kind).parameters
    given = {key: value for key, value in (REQUIRED | OPTIONS).items() if key in takes}
    shown = repr(kind(**given))
    assert given and [key for key, value in given.items() if f"{key}={value!r}" not in shown] == []


def test_repr_shows_a_tensor_by_its_shape():
    loss = fusedops.nn.CrossEntropyLoss(torch.ones(500), scale=torch.nn.Parameter(torch.ones(1)))
    assert loss.extra_repr() == "weight=Tensor[500], reduction='mean', scale=Parameter[1]"
