"""A patched model under FSDP2, against the same model unpatched and sharded alike."""

import copy
import functools
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils.fsdp_utils import fsdp2_prepare_model
from causal_models import batch, build, build_other, with_lora
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fusedops.transformers import patch, status

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@functools.cache
def mesh_of(device):
    return init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=("d",))


def sharding(units_of, **options):
    def shard(model, device):
        for unit in [*units_of(model), model]:
            fully_shard(unit, mesh=mesh_of(device), **options)
        return model

    return shard


def as_accelerate_does(model, device):
    """Its own function. An Accelerator would call it only on GPUs."""
    PartialState(cpu=device == "cpu")
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        torch_device_mesh=mesh_of(device),
        parallelism_config=SimpleNamespace(fsdp_dim_names=["d"]),
        mixed_precision="no",
        is_main_process=dist.get_rank() == 0,
        device=torch.device(device),
    )
    return fsdp2_prepare_model(accelerator, model)


def train(model, inputs):
    """Two parts of a step, and then a loss that shows that the step reached every weight."""
    labels = inputs["labels"].roll(dist.get_rank(), 1)
    for is_last in (False, True):
        torch.manual_seed(0)
        model.set_requires_gradient_sync(is_last)
        (0.7 * model(**{**inputs, "labels": labels}).loss).backward()
    gradients = [each.grad.to_local() for each in model.parameters() if each.requires_grad]
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    with torch.no_grad():
        return torch.cat([each.flatten() for each in gradients]), model(**inputs).loss


def assert_shards_alike(model, shard, device, inputs=None, tolerance=1e-4):
    inputs = inputs or batch(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(view tensor|fusedops)")
        wanted = train(shard(copy.deepcopy(model), device), inputs)
        first = shard(patch(copy.deepcopy(model)), device)
        for patched in (first, patch(shard(copy.deepcopy(model), device))):
            for ours, theirs in zip(train(patched, inputs), wanted, strict=True):
                assert (ours - theirs).norm() <= tolerance * theirs.norm()
            assert status(patched) == (True, 3, 0, None)


def ranks_with_the_head_in_each_unit(device):
    for shard in (
        sharding(lambda model: [*model.model.layers]),
        sharding(lambda model: [model.lm_head]),
        sharding(lambda model: [model.lm_head], reshard_after_forward=False),
        sharding(lambda model: [[model.model.final_layernorm, model.lm_head]]),
    ):
        assert_shards_alike(build("phi", device), shard, device)


def ranks_in_mixed_precision(device):
    shard = sharding(lambda model: [model.lm_head], mp_policy=BF16)
    assert_shards_alike(
        build("cohere", device, tie_word_embeddings=False), shard, device, None, 0.1
    )


def ranks_as_accelerate_wraps_them(device):
    for family in ("llama", "gemma2"):  # untied and tied
        assert_shards_alike(build(family, device), as_accelerate_does, device)
    model = with_lora(build("llama", device), "v_proj", modules_to_save=["lm_head"])
    assert_shards_alike(model, as_accelerate_does, device)


def ranks_with_an_adapter_on_the_head(device):
    def leaves(model):
        return [model.lm_head.lora_A.default, model.lm_head.lora_B.default, model.lm_head]

    for units_of in (lambda model: [model.lm_head], leaves):
        assert_shards_alike(with_lora(build("phi", device), "lm_head"), sharding(units_of), device)


def ranks_with_the_head_inside_a_larger_unit(device):
    model, inputs = build_other("bert", device, tie_word_embeddings=False)
    model.cls.predictions.bias.requires_grad_(False)  # unused when untied
    assert_shards_alike(model, sharding(lambda model: [model.cls]), device, inputs)
