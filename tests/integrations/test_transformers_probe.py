"""patch runs the model, and leaves no trace of that."""

import contextlib
import copy
import random

import numpy
import pytest
import torch
from causal_models import CLASSES, SIZES, assert_trains_alike, batch, build, transformers

from fusedops.transformers import patch, unpatch

LARGE = 2**18 + 1  # floats: too many to be saved on the chance of a write


def long_batch(length):
    ids = torch.randint(3, CLASSES, (1, length))
    return {"input_ids": ids, "labels": ids}


def test_block_sparse_attention_stays():
    sparse = {"block_size": 2, "num_random_blocks": 1, "attention_type": "block_sparse"}
    model = build("big_bird", is_decoder=True, **sparse)
    modules = list(model.modules())
    patch(model)
    assert list(model.modules()) == modules
    assert {getattr(each, "attention_type", "block_sparse") for each in modules} == {"block_sparse"}


def test_dynamic_rope_keeps_its_frequencies():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock = build(max_position_embeddings=12, rope_parameters=rope)
    with torch.no_grad():
        stock(**long_batch(48))  # they grow, until a short input resets them
    assert_trains_alike(stock, patch(copy.deepcopy(stock)), **long_batch(16))


def test_weights_that_a_forward_pass_rescales():
    stock = build("rwkv", num_hidden_layers=2, rescale_every=1)
    model = patch(copy.deepcopy(stock))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_trains_alike(stock, model, **batch())


class Restless(transformers.LlamaForCausalLM):
    """Changes all that it can reach."""

    def __init__(self, device, ending):
        super().__init__(transformers.LlamaConfig(**SIZES))
        self.ending, self.calls, self.lengths = ending, 0, {"seen": []}
        self.generator = torch.Generator().manual_seed(1)
        self.norm = torch.nn.BatchNorm1d(32)
        self.large = torch.nn.Buffer(torch.zeros(LARGE))
        self.plain = torch.zeros(3, device=device)
        self.to(device)

    def forward(self, input_ids, labels, **keywords):
        hidden = self.model(input_ids)[0]
        self.calls += 1
        self.added = True
        self.lengths["seen"].append(input_ids.shape[1])
        self.config.use_cache = False
        self.norm.train()(hidden[0])
        self.norm.weight.data = self.norm.weight.data + 1
        self.norm.bias.data.add_(1)
        self.large[-1:].add_(1)
        torch.add(self.plain, 1, out=self.plain)
        self.model.norm.weight.grad.zero_()
        self.lm_head.weight.grad = None
        self.extra = torch.nn.Linear(2, 2, device=hidden.device)
        random.random(), numpy.random.rand(), torch.rand(1), torch.rand(1, generator=self.generator)
        if self.ending == "raises":
            raise ValueError("it raises")
        logits = self.lm_head(hidden)
        logits = logits.relu() if self.ending == "is refused" else logits
        return self.loss_function(logits, labels, CLASSES), logits


def state_of(model):
    tensors = [*model.state_dict().values(), model.plain, model.generator.get_state()]
    tensors += [each.grad for each in model.parameters()]
    tensors += [torch.get_rng_state()]
    if model.device.type == "cuda":
        tensors += [torch.cuda.get_rng_state()]
    return {
        "tensors": [each.tolist() for each in tensors],
        "addresses": [each.data_ptr() for each in model.parameters()],
        "modules": [(each, each.training, set(vars(each))) for each in model.modules()],
        "attributes": (model.calls, copy.deepcopy(model.lengths), model.config.to_dict()),
        "random": (random.getstate(), copy.deepcopy(numpy.random.random.__self__).rand()),
    }


@pytest.mark.parametrize("ending", ["passes", "is refused", "raises"])
def test_whatever_the_forward_pass_changes_is_restored(real_device, ending):
    model = Restless(real_device, ending)
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    before = state_of(model)
    fails = pytest.raises(ValueError, match="more than a scale")
    with fails if ending == "is refused" else contextlib.nullcontext():
        unpatch(patch(model))
    after = state_of(model)
    assert [name for name in before if after[name] != before[name]] == []


def test_a_model_that_can_not_be_tried_out_is_checked_at_its_first_call():
    model = patch(Restless("cpu", "raises"))
    model.model.norm.weight.grad = torch.zeros(32)
    with pytest.raises(ValueError, match="it raises"):
        model(**batch())
    model.ending = "is refused"
    with pytest.raises(ValueError, match="it applies relu to the logits"):
        model(**batch())


def test_a_pending_backward_pass_survives():
    stock = build()
    model = copy.deepcopy(stock)
    losses = [each(**batch()).loss for each in (stock, model)]
    patch(model)
    torch.autograd.backward(losses)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert ours.grad.equal(theirs.grad)


def test_weights_are_not_copied():
    model = build(intermediate_size=LARGE // 16)
    model.quantised = torch.nn.Buffer(torch.zeros(LARGE))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        patch(model)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 4 * LARGE
