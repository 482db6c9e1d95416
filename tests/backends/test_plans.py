"""The planner on full-size inputs, for several cards, with a back end that launches nothing."""

import ctypes
import itertools
from contextlib import contextmanager

import pytest
import torch

import fusedops
from fusedops import _C, _plans

KIB = 1024


class Limits(ctypes.Structure):
    _fields_ = (
        ("multiprocessors", ctypes.c_int),
        ("shared_per_multiprocessor", ctypes.c_int),
        ("shared_per_block", ctypes.c_int),
        ("max_cluster", ctypes.c_int),
        ("has_workspace", ctypes.c_bool),
        ("early_launch", ctypes.c_bool),
        ("runs_head", ctypes.c_bool),
        ("bytes_a_cycle", ctypes.c_int),
    )


H100 = Limits(132, 228 * KIB, 227 * KIB, 16, True, True, True, 12)
H200 = Limits(132, 228 * KIB, 227 * KIB, 16, True, True, True, 18)
A100 = Limits(108, 164 * KIB, 163 * KIB, 1, True, False)
T4 = Limits(40, 64 * KIB, 64 * KIB, 1, True, False)


@contextmanager
def planning_for(limits, accepts=lambda plan: True):
    @ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int, ctypes.POINTER(Limits), ctypes.c_void_p)
    def get_limits(device, answer, error):
        answer[0] = limits
        return True

    @ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 3, ctypes.POINTER(ctypes.c_int))
    def run_slices(job, plan, launch, error_kind):
        error_kind[0] = _C.ERROR_LAUNCH_SHAPE
        return accepts(_plans.last())

    entries = get_limits, run_slices, None, run_slices  # the last takes the operators on logits
    table = (ctypes.c_void_p * 4)(*[ctypes.cast(each, ctypes.c_void_p) for each in entries])
    with _plans.forced(backend=ctypes.addressof(table)):
        yield


def plan_of(operator, shape, dim, dtype=torch.float32, **options):
    operator(torch.empty(shape, dtype=dtype), dim, **options)  # pages that are never touched
    return _plans.last()


@pytest.mark.parametrize("limits", [H100, A100, T4])
def test_plans_keep_to_the_limits(limits):
    lengths = [n + odd for n in (2, 20, 500, 6000, 70_000, 1_000_000) for odd in (0, 1)]
    dtypes = [torch.bfloat16, torch.float32, torch.float64]

    def loss(logits, dim):
        logits = logits.movedim(dim, 1)
        return fusedops.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.int64))

    with planning_for(limits):
        for length, others, dim, dtype, operator in itertools.product(
            lengths, (1, 7, 200, 201), (0, 1), dtypes, (fusedops.logsumexp, fusedops.softmax, loss)
        ):
            plan = plan_of(operator, (others, length) if dim else (length, others), dim, dtype)
            assert plan["shared_bytes"] <= limits.shared_per_block
            assert plan["join"] != "cluster" or plan["splits"] <= limits.max_cluster
            assert (plan["workspace_bytes"] > 0) == (plan["join"] == "grid" or operator is loss)
            if plan["join"] == "grid":
                side_by_side = -(-plan["blocks"] // limits.multiprocessors)
                assert side_by_side * plan["threads"] <= 4 * 256
                assert (
                    side_by_side * (plan["shared_bytes"] + KIB) <= limits.shared_per_multiprocessor
                )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [4096, 32_768, 36_000, 50_257, 128_256, 140_000, 262_144])
def test_hopper_holds_a_row_between_the_passes(width, dtype):
    with planning_for(H100):
        plan = plan_of(fusedops.softmax, (600, width), 1, dtype)
    tile_bytes = 64
    held = plan["splits"] * plan["lanes"] * plan["resident_tiles"] * tile_bytes
    assert plan["access"] == "vector" and held >= width * dtype.itemsize


@pytest.mark.parametrize("operator", [fusedops.logsumexp, fusedops.softmax])
def test_a_few_long_rows_fill_the_chip(operator):
    with planning_for(H100):
        assert plan_of(operator, (8, 128_256), 1)["blocks"] >= 128
        assert plan_of(operator, (1, 10_000_000), 1)["blocks"] >= 2 * H100.multiprocessors


@pytest.mark.parametrize("height", [513, 4097, 8192, 16_384])
def test_hopper_holds_tall_columns_in_few_blocks(height):
    with planning_for(H100):
        plan = plan_of(
            fusedops.softmax, (height, 65_536 * 4096 // height // 64 * 64), 0, torch.bfloat16
        )
    assert plan["strategy"] == "panels" and plan["join"] != "grid"
    assert height / plan["splits"] / plan["lanes"] >= 12


def test_faster_memory_reads_a_ragged_panel_twice_sooner():
    joins = []
    for limits in (H100, H200):
        with planning_for(limits):
            joins.append(plan_of(fusedops.softmax, (4001, 50_001), 0, torch.bfloat16)["join"])
    assert joins == ["cluster", "grid"]


@pytest.mark.parametrize("option", ["scale", "bias", "mask"])
@pytest.mark.parametrize("operator", [fusedops.logsumexp, fusedops.softmax])
@pytest.mark.parametrize("length", [3, 8, 50, 405, 1001, 4096, 30_001])
@pytest.mark.parametrize("dim", [0, 1])
def test_an_option_along_the_slice_needs_no_general_tile(option, operator, length, dim):
    shape = (4001, length) if dim else (length, 4001)
    along = torch.ones((length,) if dim else (length, 1), dtype=torch.bfloat16)
    value = {"scale": 0.5, "bias": along, "mask": along.bool()}[option]
    with planning_for(H100):
        plan = plan_of(operator, shape, dim, torch.bfloat16, **{option: value})
    is_small = 4001 * length < 1 << 18
    assert plan["access"] != "general" or (is_small and operator is fusedops.softmax and not dim)


@pytest.mark.parametrize("length", [3, 8, 21, 64, 405, 4096])
@pytest.mark.parametrize("dim", [0, 1])
def test_weights_along_the_slice_need_no_general_tile(length, dim):
    shape = (40_001, length) if dim else (length, 40_001)
    b = torch.ones((length,) if dim else (length, 1))
    with planning_for(H200):
        assert plan_of(fusedops.special.logsumexp, shape, dim, b=b)["access"] != "general"


@pytest.mark.parametrize(("length", "lanes"), [(21, 1), (127, 2), (16_384, 64)])
def test_a_lane_sums_many_float64_elements(length, lanes):
    with planning_for(H200):
        plan = plan_of(fusedops.logsumexp, ((1 << 26) // length, length), 1, torch.float64)
    assert plan["lanes"] == lanes


@pytest.mark.parametrize(("length", "strategy"), [(71, "staged"), (255, "rows")])
def test_a_whole_bias_on_short_odd_rows_is_staged(length, strategy):
    bias = torch.empty(40_000, length, dtype=torch.bfloat16)
    with planning_for(H200):
        plan = plan_of(fusedops.softmax, bias.shape, 1, bias.dtype, bias=bias)
    assert plan["strategy"] == strategy


def test_a_thin_last_wave_is_split():
    with planning_for(H100):
        plan = plan_of(fusedops.logsumexp, (640, 393_216), 1, torch.bfloat16)
    assert plan["blocks"] >= 4 * 4 * H100.multiprocessors


def test_a_refused_launch_is_planned_again_without_waiting_blocks():
    with planning_for(H100, accepts=lambda plan: plan["join"] != "cluster"):
        for shape in [(8, 128_256), (600, 128_256), (1, 10_000_000)]:
            assert plan_of(fusedops.softmax, shape, 1)["join"] != "cluster"


@pytest.mark.parametrize(
    ("classes", "dtype", "forward", "backward"),
    [
        (114, torch.bfloat16, "staged", "staged"),
        (310, torch.bfloat16, "staged", "rows"),
        (155, torch.float32, "rows", "rows"),
    ],
)
def test_each_pass_stages_ragged_logits_up_to_its_own_length(classes, dtype, forward, backward):
    logits = torch.empty(100_000, classes, dtype=dtype, requires_grad=True)
    with planning_for(H200):
        stats = fusedops.token_logprobs(logits, torch.zeros(100_000, dtype=torch.int64))
        assert _plans.last()["strategy"] == forward
        stats.logprobs.sum().backward()
        assert _plans.last()["strategy"] == backward
