"""What a patched training call returns: no logits, and every other field in its place."""

import copy
import dataclasses

import pytest
import torch
from causal_models import SIZES, batch, build, pickled, transformers
from torch._subclasses import FakeTensorMode

from fusedops.transformers import patch


def assert_alike_but_for_logits(ours, theirs, logits_at):
    assert len(ours) == len(theirs) and ours[logits_at] is None
    for at, (mine, wanted) in enumerate(zip(ours, theirs, strict=True)):
        if isinstance(wanted, transformers.Cache):
            assert type(mine) is type(wanted)
        elif at != logits_at:
            torch.testing.assert_close(mine, wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("family", "logits_at"), [("llama", 1), ("mixtral", 2)])
def test_every_field_keeps_its_position(family, logits_at):
    stock, inputs = build(family), {**batch(), "output_hidden_states": True}
    model = patch(copy.deepcopy(stock))
    theirs, output = stock(**inputs).to_tuple(), model(**inputs)
    by_index = [output[at] for at in range(len(theirs))]
    for ours in (model(**inputs, return_dict=False), output.to_tuple(), output[:], by_index):
        assert_alike_but_for_logits(ours, theirs, logits_at)


def test_a_tuple_by_configuration_in_any_layout():
    class Reordered(transformers.LlamaForCausalLM):
        @transformers.utils.can_return_tuple
        def forward(self, input_ids, labels, **keywords):
            hidden = self.model(input_ids, return_dict=True)[0]
            logits = self.lm_head(hidden)
            loss = self.loss_function(logits, labels, logits.shape[-1])
            return Output(loss, hidden, hidden[:, :0], logits.double())

    @dataclasses.dataclass
    class Output(transformers.utils.ModelOutput):
        loss: torch.Tensor = None
        hidden: torch.Tensor = None
        empty: torch.Tensor = None
        logits: torch.Tensor = None

    stock = Reordered(transformers.LlamaConfig(**SIZES, return_dict=False))
    model = patch(copy.deepcopy(stock))
    assert_alike_but_for_logits(model(**batch()), stock(**batch()), 3)
    assert_alike_but_for_logits(model(**batch(), return_dict=True)[:], stock(**batch()), 3)


def test_absent_logits_are_none_and_say_why():
    theirs, output = build()(**batch()), patch(build())(**batch())
    assert isinstance(output, type(theirs)) and output["loss"] is output.loss
    assert output.logits is None and output.get("logits") is None and "logits" not in output
    assert list(output) == [name for name in theirs if name != "logits"]
    with pytest.raises(KeyError, match=r"fusedops.transformers.patch builds no logits.*eval\(\)"):
        output["logits"]
    assert "fusedops.transformers.patch builds no logits" in repr(output)


def test_using_absent_logits_says_why():
    output = patch(build())(**batch())
    with pytest.raises(AttributeError, match="patch builds no logits"):
        (lambda: output.logits.argmax(-1))()
    with pytest.raises(TypeError, match="patch builds no logits"):
        (lambda: output.logits[..., :-1, :])()
    assert (lambda: (output.logits, 1)[0])() is None
    assert (lambda: {None: 1}[output.logits])() == 1
    assert (lambda: output.logits.__class__)() is type(None)
    output.logits = logits = torch.ones(3)
    assert output.logits.sum() == 3 and output["logits"] is logits


def test_the_gap_survives_rebuilding():
    accelerate = pytest.importorskip("accelerate")
    with torch.no_grad():
        output = patch(build())(**batch(), use_cache=False, output_hidden_states=True)
    for rebuild in (
        pickled,
        copy.deepcopy,
        dataclasses.replace,
        accelerate.utils.convert_to_fp32,
        lambda each: torch.utils._pytree.tree_map(torch.clone, each),
    ):
        assert_alike_but_for_logits(rebuild(output)[:], output[:], 1)


def test_the_gap_inside_and_after_a_compiled_graph():
    @torch.compile(fullgraph=True, backend="eager")
    def run(inputs):
        output = model(**inputs)
        return output, output[:], output.logits

    stock = build("phi")
    model = patch(copy.deepcopy(stock))
    inputs = {**batch(), "use_cache": False, "output_hidden_states": True}
    theirs = stock(**inputs)[:]
    model(**inputs)  # transformers installs its hooks
    output, inside, logits = run(inputs)
    assert logits is None
    for ours in (output[:], inside):
        assert_alike_but_for_logits(ours, theirs, 1)


@pytest.mark.parametrize("static_graph", [False, True])
def test_under_distributed_data_parallel(static_graph):
    stock = build()
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(
            copy.deepcopy(stock), static_graph=static_graph, find_unused_parameters=not static_graph
        )
        ours, theirs = patch(model)(**batch()), stock(**batch())
        for output in (ours, theirs):
            output.loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_alike_but_for_logits(ours[:], theirs[:], 1)
    torch.testing.assert_close(model.module.lm_head.weight.grad, stock.lm_head.weight.grad)


def test_fake_tensors_pass_with_a_warning():
    model, inputs = patch(build("llama")), batch()
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.warns(UserWarning, match="fake"):
        loss = model(**inputs).loss
    assert loss.shape == () and loss.requires_grad
