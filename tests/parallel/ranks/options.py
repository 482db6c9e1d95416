"""The per-token options across ranks, in fusedops.distributed and on DTensors."""

import itertools

import torch
import torch.distributed as dist
from inputs import random
from linear_oracle import head, room_for
from option_oracle import DETAILS, LOSS_DETAILS, check_options
from ranks.dtensors import full, layouts, mesh_on
from ranks.sharded import CLASSES, RANK, shards
from token_oracle import targets
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map

import fusedops
from fusedops import distributed


def calls(device, classes):
    """Each function's name, its arguments and its options."""
    input, weight, _ = head((9,), 5, classes, torch.float64, device)
    logits = random((9, classes), torch.float64, device)
    target, index = targets((9,), classes, device, 0.3), targets((9, 40), classes, device, 0.3)
    # Equal best scores, on different ranks.
    logits.detach()[:4, 3::5] = 9
    scale = torch.tensor(1.2, dtype=torch.float64, device=device, requires_grad=True)
    stats = {"ignore_index": -100, "details": DETAILS, "entropy": True, "scale": scale}
    yield "token_logprobs", (logits, index), stats
    yield "linear_token_logprobs", (input, weight, index), stats
    mask = (torch.rand(9, classes) < 0.6).to(device).scatter(1, target.clamp(min=0)[:, None], True)
    for reduction in ("mean", "none"):
        loss = {"token_weight": random((9,), torch.float64, device), "reduction": reduction}
        loss |= {"scale": scale, "label_smoothing": 0.1, "weight": torch.rand(classes).to(logits)}
        yield "cross_entropy", (logits, target), loss | {"mask": mask}
        loss["details"] = LOSS_DETAILS
        yield "linear_cross_entropy", (input, weight, target), loss
        yield "linear_cross_entropy", (input.detach(), weight.detach(), target), loss


def shard_of(whole, place):
    """The whole gets every rank's gradient."""

    def summed(gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient

    whole = whole.view_as(whole)
    if whole.requires_grad:
        whole.register_hook(summed)
    return whole[place]


def ranks_sharded(device):
    for (part, where), (name, args, options) in itertools.product(shards(), calls(device, CLASSES)):

        def function(first, *others, name=name, part=part, where=where, **options):
            if "linear" in name:
                others = shard_of(others[0], part), others[1]
                options["max_workspace_bytes"] = room_for(40 if RANK else 8, others[0])
            else:
                first = shard_of(first, (..., part))
            if "mask" in options:
                options["mask"] = options["mask"][:, part]
            if name == "linear_cross_entropy":
                options["skip_ignored"] = RANK == 1
            return getattr(distributed, name)(first, *others, **options, **where)

        check_options(name, *args, function=function, **options)


def ranks_dtensors(device):
    if (dist.get_backend(), device) == ("gloo", "cuda"):  # which DTensor's collectives can't take
        return
    mesh = mesh_on(device)
    for layout, (name, args, options) in itertools.product(
        layouts(device, 0, 1), calls(device, 13)
    ):

        def function(*args, name=name, layout=layout, **options):
            *before, split, index = args
            split = DTensor.from_local(split, mesh, [Replicate()] * mesh.ndim).redistribute(
                mesh, layout
            )
            return tree_map(full, getattr(fusedops, name)(*before, split, index, **options))

        check_options(name, *args, function=function, **options)
