"""merge_attention, beside the formula in PyTorch."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from harness.peers import compiled, merge_formula
from harness.report import Row
from harness.timing import copy_bandwidth, device_time, wall_time
from torch import Tensor

import fusedops

Shape = tuple[int, ...]


def parts_of(shape: Shape) -> tuple[Tensor, Tensor]:
    outputs = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    lses = torch.randn(shape[:-1], device="cuda")
    for ours, theirs in zip(
        fusedops.merge_attention(outputs, lses), merge_formula(outputs, lses), strict=True
    ):
        assert torch.dist(ours, theirs) < 0.01 * theirs.norm()
    return outputs, lses


def name_of(shape: Shape, note: str = "") -> str:
    return f"merge_attention {'x'.join(map(str, shape))} bf16{note}"


def bytes_of(*tensors: Tensor) -> int:
    return sum(each.nbytes for each in tensors)


@pytest.mark.parametrize("shape", [(2, 32768, 32, 128), (8, 8192, 32, 128)], ids=str)
def test_headline(race: Callable[..., Row], shape: Shape, pytestconfig: pytest.Config) -> None:
    outputs, lses = parts_of(shape)
    functions = {"fusedops": fusedops.merge_attention}
    if not pytestconfig.getoption("--no-peers"):
        functions |= {"PyTorch": merge_formula, "compile": compiled(merge_formula)}
    row = race(
        name_of(shape),
        {k: partial(device_time, partial(f, outputs, lses)) for k, f in functions.items()},
    )
    row.aim_at_floor(bytes_of(outputs, lses, outputs[0], lses[0]), copy_bandwidth(), 1.10)
    row.aim("fastest peer", min(row.peers.values(), default=None), 1.03)


@pytest.mark.parametrize("form", ["stacked", "lists", "both"])
@pytest.mark.parametrize(
    "shape", [(2, 32769, 33, 128), (3, 32769, 31, 96), (9, 8191, 33, 136)], ids=str
)
def test_neighbour(race: Callable[..., Row], shape: Shape, form: str) -> None:
    parts = parts_of(shape)
    upstream = fusedops.merge_attention(*parts)
    moved = bytes_of(*parts, *upstream)
    call = partial(fusedops.merge_attention, *(map(list, parts) if form == "lists" else parts))
    if form == "both":
        parts = [each.requires_grad_() for each in parts]
        moved = 2 * moved + bytes_of(*parts)

    def both() -> object:
        return torch.autograd.grad(call(), parts, upstream)

    row = race(
        name_of(shape, f" {form}"),
        {"fusedops": partial(device_time, both if form == "both" else call)},
    )
    row.aim_at_floor(moved, copy_bandwidth(), 1.10)


def test_in_place(race: Callable[..., Row]) -> None:
    shape = (2, 32768, 32, 128)
    outputs, lses = parts_of(shape)
    state = outputs[0].float(), lses[0]
    call = partial(fusedops.merge_attention, [state[0], outputs[1]], [state[1], lses[1]], out=state)
    row = race(name_of(shape, " into fp32, in place"), {"fusedops": partial(device_time, call)})
    row.aim_at_floor(bytes_of(*state, *state, outputs[1], lses[1]), copy_bandwidth(), 1.10)


def test_small(race: Callable[..., Row]) -> None:
    shape = (16, 64, 32, 128)
    outputs, lses = parts_of(shape)
    functions = {"fusedops": fusedops.merge_attention, "PyTorch": merge_formula}
    row = race(
        name_of(shape, " small"),
        {k: partial(wall_time, partial(f, outputs, lses)) for k, f in functions.items()},
    )
    row.aim("PyTorch", row.peers["PyTorch"], 1 / 8)
