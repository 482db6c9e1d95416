"""The ordinary functions on DTensors of each placement. Four ranks make a mesh of two dims."""

import itertools
import math
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from inputs import random
from linear_oracle import head
from ranks.sharded import collectives
from token_oracle import loss_of, stats_of, targets
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn import functional

import fusedops

SIZE = dist.get_world_size()
WHOLE = Replicate()


@cache
def mesh_on(device):
    return init_device_mesh(device, (2, 2) if SIZE == 4 else (SIZE,))


def layouts(device, *dims):
    """Every way to place a tensor with each dim of the mesh on one of `dims`, or on none."""
    return list(itertools.product([*map(Shard, dims), WHOLE], repeat=mesh_on(device).ndim))


def placed(values, layout):
    if layout is None:
        return values.detach().requires_grad_(values.requires_grad)
    mesh = mesh_on(values.device.type)
    whole = DTensor.from_local(values.detach(), mesh, [WHOLE] * mesh.ndim)
    return whole.redistribute(mesh, layout).detach().requires_grad_(values.requires_grad)


def full(values):
    return values.full_tensor() if isinstance(values, DTensor) else values


def compare(ours, theirs, operands, placements):
    own = list(map(placed, operands, placements))
    results, expected = (
        [each for each in ([values] if torch.is_tensor(values) else values) if each is not None]
        for values in (ours(*own), theirs(*operands))
    )
    assert all(isinstance(each, DTensor) for each in results)
    results, upstream = list(map(full, results)), list(map(torch.randn_like, expected))
    for outputs, leaves in ((results, own), (expected, operands)):
        wanted = [each for each in leaves if each.requires_grad]
        outputs += map(full, torch.autograd.grad(outputs, wanted, upstream))
    torch.testing.assert_close(results, expected, rtol=1e-10, atol=1e-14)


def ranks_slices(device):
    operands = [random(shape, torch.float64, device) for shape in [(5, 7, 4), (5, 1, 1), (7, 1)]]
    mask = torch.rand(7, 4, device=device) > 0.2
    mask[0] = True

    def ours(name, dim, x, scale, bias):
        return getattr(fusedops, name)(x, dim, scale=scale, bias=bias, mask=mask)

    def theirs(name, dim, x, scale, bias):
        return getattr(torch, name)((x * scale + bias).masked_fill(~mask, -math.inf), dim)

    calls = [("logsumexp", 1), ("logsumexp", (0, 1)), ("softmax", 1)]
    for layout, call in itertools.product(layouts(device, 0, 1, 2), calls):
        placements = layout, None, layouts(device, 0)[0]
        compare(partial(ours, *call), partial(theirs, *call), operands, placements)


def ranks_large_values_and_partial_sums(device):
    mesh = mesh_on(device)
    x = placed(
        torch.full((SIZE + 1,), 1e8, device=device, requires_grad=True), layouts(device, 0)[0]
    )
    (gradient,) = torch.autograd.grad(fusedops.logsumexp(x, 0).full_tensor(), x)
    assert full(gradient).tolist() == pytest.approx([1 / (SIZE + 1)] * (SIZE + 1), rel=1e-6)
    x = random((3, 4), torch.float64, device, grad=False)
    summed = DTensor.from_local(x, mesh, [Partial()] * mesh.ndim)
    torch.testing.assert_close(full(fusedops.log_softmax(summed, 1)), (SIZE * x).log_softmax(1))


def ranks_merge_attention(device):
    def formula(outputs, lses):
        return (lses.softmax(1)[..., None] * outputs).sum(1), lses.logsumexp(1)

    def listed(outputs, lses):
        return fusedops.merge_attention([outputs, 2 * outputs], [lses, -lses])

    operands = random((5, 4, 6), torch.float64, device), random((5, 4), torch.float64, device)
    for layout in layouts(device, 0, 1, 2):
        placements = layout, layouts(device, 1)[0]
        compare(partial(fusedops.merge_attention, dim=1), formula, operands, placements)
        compare(listed, listed, operands, placements)


def ranks_logits(device):
    for layout, classes in itertools.product(layouts(device, 0, 1, 2), (12, 13)):
        logits, target = (
            random((5, classes, 4), torch.float64, device),
            targets((5, 4), classes, device, 0.2),
        )
        options = {"weight": torch.rand(classes).to(logits), "label_smoothing": 0.1}
        for reduction, of_target in (("mean", None), ("none", layouts(device, 0)[0])):
            compare(
                partial(fusedops.cross_entropy, reduction=reduction, **options),
                lambda x, t, r=reduction, o=options: loss_of(x.mT, t, reduction=r, **o),
                (logits, target),
                (layout, of_target),
            )
        compare(
            lambda x, i, s: fusedops.token_logprobs(x, i, scale=s, entropy=True),
            partial(stats_of, entropy=True),
            (
                logits,
                targets((5, classes, 2), 4, device),
                random((5, classes), torch.float64, device),
            ),
            (layout, None, None),
        )


def ranks_linear_forms(device):
    pairs = itertools.product(layouts(device, 0, 1), layouts(device, 0), (12, 13))
    for of_weight, of_input, classes in pairs:
        operands = *head((5,), 6, classes, torch.float64, device), targets((5,), classes, device)
        placements = of_input, of_weight, None, None
        compare(
            lambda x, w, b, t: fusedops.linear_cross_entropy(x, w, t, linear_bias=b),
            lambda x, w, b, t: loss_of(functional.linear(x, w, b), t),
            operands,
            placements,
        )
        compare(
            lambda x, w, b, t: fusedops.linear_token_logprobs(x, w, t, linear_bias=b),
            lambda x, w, b, t: stats_of(functional.linear(x, w, b), t),
            operands,
            placements,
        )


def ranks_keep_their_logits(device):
    layout = [Shard(1), *[WHOLE] * (mesh_on(device).ndim - 1)]
    logits, target = placed(random((8, 600), device=device), layout), targets((8,), 600, device)
    with collectives() as sizes, CommDebugMode() as mode:
        loss = fusedops.cross_entropy(logits, target)
        loss.backward()
    assert sizes == [32 + 8 * 5 * 4] and mode.get_total_counts() <= 1
    assert logits.grad.placements == logits.placements


def ranks_all_report_a_bad_target(device):
    layout = layouts(device, 0)[0]
    target = placed(torch.tensor([0] * 7 + [5], device=device), layout)
    with pytest.raises(IndexError, match=r"target\[7\] is 5"):
        fusedops.cross_entropy(
            placed(random((8, 5), device=device), layout), target, check_targets=True
        )
