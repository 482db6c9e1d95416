"""The fused head across ranks. On the CPU it runs in the emulator."""

import contextlib
import ctypes
import functools
from unittest import mock

import torch
import torch.distributed as dist
from head_oracle import BAND, check, problem, room_for
from meters import counting_products
from token_oracle import targets

from build_support.emulator import build_emulator
from fusedops import _plans
from fusedops._spec import linear

RANK, SIZE = dist.get_rank(), dist.get_world_size()
CLASSES = 230
BOUNDS = [0, *[200, 215][: SIZE - 1], CLASSES]
SHARD = slice(*BOUNDS[SIZE - 1 - RANK : SIZE + 1 - RANK])


def on_the_fused_head(checks):
    @functools.wraps(checks)
    def run(device):
        backend = contextlib.nullcontext()
        if device == "cpu":
            library = ctypes.CDLL(str(build_emulator()))
            table = ctypes.addressof(ctypes.c_void_p.in_dll(library, "fo_cuda_backend"))
            backend = _plans.forced(backend=table, multiprocessors=4)
        with backend:
            checks(device)

    return run


@on_the_fused_head
def ranks_options(device):
    operands, target = problem(device, (90,), 16, CLASSES, ignored=0.2)
    weight = torch.rand(CLASSES, device=device) + 0.1
    for options in [
        {"z_loss": 1e-2},
        {"label_smoothing": 0.2, "weight": weight},
        {"label_smoothing": 0.2, "softcap": 3.0},
        {"reduction": "none", "label_smoothing": 0.1},
    ]:
        check(operands, target, shard=SHARD, **options)
    scale = (torch.rand(90, device=device) + 0.5).requires_grad_()
    index = targets((90, 3), CLASSES, device)
    check(operands, index, shard=SHARD, stats=True, entropy=True, scale=scale)


@on_the_fused_head
def ranks_whose_scores_lie_far_apart(device):
    for low, depth in [(slice(0, 1), 50), (slice(0, 200), 100), (slice(200, None), 10_000)]:
        operands, target = problem(device, (40,), 16, CLASSES)
        operands[2].detach()[low] = -depth
        check(operands, target, shard=SHARD)
    operands, target = problem(device, (40,), 16, CLASSES)
    operands[2].detach()[3] = 25
    check(operands, target.fill_(3), shard=SHARD, reduction="none", atol=0)


@on_the_fused_head
def ranks_that_cut_unlike_chunks(device):
    """Three blocks. A rank that has no room for one makes its logits twice."""
    operands, target = problem(device, (5 * BAND,), 72, CLASSES, ignored=0.1)
    target[2 * BAND : 4 * BAND] = -100
    for bands, products in [(2, 3 * 3), (1, 4 * 5) if RANK == 0 else (5, 3)]:
        limit = room_for(bands, operands[1][SHARD])
        with mock.patch.object(linear, "BLOCK_TOKENS", 2 * BAND), counting_products() as counted:
            check(operands, target, shard=SHARD, limit=limit)
        assert len(counted) == products
