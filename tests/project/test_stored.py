"""What was saved with an earlier release still loads and runs.

Each folder under stored/ is named after the release's commit. objects.pt holds inputs, modules, a
patched Llama and their results. program.pt2 is an exported program that calls every operator.
names.pickle has each public function and class by its name, and a TokenStats.
"""

import copy
import pathlib
import pickle
import subprocess
import sys

import pytest
import torch
from causal_models import accelerating, pickled

import fusedops.library
from fusedops.transformers import patch, unpatch

MODULES = 4


@pytest.fixture(params=["690224e"])
def folder(request):
    return pathlib.Path(__file__).parent / "stored" / request.param


@pytest.fixture
def objects(folder):
    # The Llama's own layers, as 5.27 pickles them, don't load in 5.17.
    pytest.importorskip("transformers", minversion="5.27")
    return torch.load(folder / "objects.pt", weights_only=False)


def run_fresh(program, *args):
    subprocess.run([sys.executable, "-c", program, *args], check=True, timeout=120)


def test_functions_and_results_in_a_fresh_process(folder):
    program = """
import pickle, sys
named, stats = pickle.load(open(sys.argv[1], "rb"))
assert "torch" not in sys.modules
import fusedops
assert len(named) == 12 and all(getattr(fusedops, name) is named[name] for name in named)
assert type(stats) is fusedops.TokenStats and stats == (1, 2, None)
"""
    run_fresh(program, folder / "names.pickle")


def test_a_patchs_names_in_a_fresh_process():
    program = r"""
import pickle
for name in ("Patch", "_Loss", "_divert"):
    found = pickle.loads(f"cfusedops._torch.causal_patch\n{name}\n.".encode())
    assert (found.__module__, found.__name__) == ("fusedops.transformers", name)
"""
    run_fresh(program)


def test_new_pickles_name_no_private_module():
    things = [getattr(fusedops, name) for name in fusedops.__all__]
    things += [fusedops.TokenStats(1, 2, None), fusedops.nn.LogSumExp(0), patch, unpatch]
    assert b"fusedops._" not in pickle.dumps(things)


def test_modules(objects):
    (x, _, target), modules, _, results = objects
    arguments = (x,), (x,), (x, target % 8), (x, target)
    ours = [module(*given) for module, given in zip(modules, arguments, strict=True)]
    torch.testing.assert_close(ours, results[:MODULES])


def test_an_exported_program(folder, objects):
    inputs, _, _, results = objects
    program = torch.export.load(folder / "program.pt2").module()
    torch.testing.assert_close(list(program(*inputs)), results[MODULES + 1 :])


def assert_gives_its_loss(model, objects, is_patched=True, **tolerances):
    (_, _, target), _, _, results = objects
    output = model(input_ids=target[None], labels=target[None])
    assert (output.logits is None) == (output[1] is None) == is_patched
    torch.testing.assert_close(output.loss, results[MODULES], **tolerances)
    return output.loss


def test_a_patched_model(objects):
    model = objects[2]
    assert b"fusedops._" not in pickle.dumps(model)
    for each in (copy.deepcopy(model), pickled(model), model):
        assert_gives_its_loss(each, objects)
        assert_gives_its_loss(unpatch(each), objects, is_patched=False)
        assert "forward" not in vars(each)
        assert_gives_its_loss(patch(each), objects)


def test_a_patched_model_under_accelerate(objects):
    with accelerating() as accelerator:
        model = accelerator.prepare(objects[2])
    duplicate = copy.deepcopy(model)
    assert_gives_its_loss(duplicate, objects, rtol=0.01, atol=0).backward()
    assert model.lm_head.weight.grad is None and duplicate.lm_head.weight.grad is not None
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    for each in (model, pickled(model)):
        assert_gives_its_loss(each, objects)
