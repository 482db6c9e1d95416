"""Each way that the CPU moves a strip, holds a unit and groups tokens, against float64."""

import ctypes
import mmap

import pytest
import torch
from inputs import random, relaid
from merge_oracle import check_merge
from option_oracle import check_options
from oracle import DTYPES, OPERATORS, check
from token_oracle import check_loss, check_stats, targets

import fusedops

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
WIDE = [torch.bfloat16, torch.float64]
# Around a square of 8 or 16 lanes and a strip, with every kind of remainder.
LENGTHS = [2, 3, 5, 8, 13, 16, 17, 27, 32, 39, 95]
ALONG = 301  # too long to be transposed


def kept(*shape):
    return torch.rand(shape) < 0.8


@each_dtype
def test_short_rows_are_transposed(cpu, dtype):
    for length, name in zip(LENGTHS, OPERATORS * 4, strict=False):
        x = relaid(random((37, length), dtype), pads=[0, length % 2])
        check(name, x, 1)
        check("softmax", x, 1, bias=random(x.shape, dtype, grad=False), mask=kept(*x.shape))


@each_dtype
def test_every_partial_vector(cpu, dtype):
    for lanes in range(1, 17):
        for shape, dim in [((2, 96 + lanes), 1), ((5, 16 + lanes), 0)]:
            x = relaid(random(shape, dtype), pads=[0, 1])
            out = relaid(x.detach(), pads=[0, 1])
            check("softmax", x, dim, mask=kept(*shape))
            check("log_softmax", x.detach(), dim, out=out)
            assert out.as_strided(shape[:1], out.stride()[:1], shape[1]).isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_nothing_is_touched_past_an_array(cpu, dtype, request):
    if "qemu" in request.node.name:
        pytest.skip("qemu works on a copy")
    room = 4 * mmap.PAGESIZE

    def before_a_hole(values):
        pages = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[room:].data_ptr()), 1, 0)
        return (
            pages[room - values.nbytes : room].view(values.dtype).view(values.shape).copy_(values)
        )

    for length in [*LENGTHS, *range(97, 113)]:
        x, mask = before_a_hole(random((19, length), dtype, grad=False)), kept(19, length)
        for dim in (0, 1):
            check("softmax", x, dim, mask=before_a_hole(mask), out=before_a_hole(x))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_input_and_output_that_lie_in_different_ways(cpu, name, dtype):
    check(name, random((150, 45), dtype).T, 1, bias=random((150,), dtype))
    if name != "logsumexp":
        out = torch.empty(150, 45, dtype=dtype).T
        check(name, random((45, 150), dtype, grad=False), 1, out=out)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 8, 9])
def test_a_few_rows_across(cpu, name, rows):
    check(name, random((rows, 549), DTYPES[rows % 4]), 0)
    x, bias = random((2, rows, 75), torch.bfloat16), random((rows, 1), grad=False)
    check(name, x, 1, scale=random((75,), grad=False), bias=bias, mask=kept(rows, 75))


@pytest.mark.parametrize("name", OPERATORS)
def test_short_rows_on_a_short_line(cpu, name):
    check(name, random((35, 3, 22)), 2, bias=random((35, 1, 22)), mask=kept(35, 3, 22))
    check_stats(random((35, 4, 22))[:, 1:], torch.randint(22, (35, 3, 2)))


@pytest.mark.parametrize(
    "shape", [(35, 7, 2), (2, 35, 7, 3), (35, 2, 5), (35, 4, 12), (3, 200, 2), (3, 200, 4)], ids=str
)
def test_a_few_slices_to_a_line(cpu, shape):
    for name, dtype in zip(OPERATORS, DTYPES[1:], strict=True):
        x = relaid(random(shape, dtype), pads=[1] * len(shape))
        check(name, x, -2, bias=random(shape[-2:], dtype))
    x = random(shape).movedim(-2, 1)
    check_loss(x, targets(x.shape[:1] + x.shape[2:], x.shape[1]))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 9001), 1), ((8, 66_000), 1), ((700, 70), 0), ((2100, 260), 0)], ids=str
)
def test_units_that_are_held_on_the_heap(cpu, name, shape, dim):
    check(name, random(shape), dim, scale=0.5)


@each_dtype
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_gradients_from_rows_where_they_lie(cpu, name, dtype):
    """The long ones are cut into pieces, and the longest has pieces with nothing in them."""
    for shape in [(5, 96), (5, 113), (40, 531), (2, 70_001), (1, 4_300_003)]:
        check(name, relaid(random(shape, dtype), pads=[0, 1]), 1)
    for shape in [(37, 33), (37, 531), (2, 70_001)]:
        for scale in (-0.7, random((shape[0], 1), dtype, grad=False)):
            check(name, random(shape, dtype), 1, scale=scale)


@each_dtype
def test_the_lanes_of_several_rows_are_joined_together(cpu, dtype):
    for rows in range(1, 15):
        # Far apart, so that a row with its neighbour's maximum would show.
        x = (random((rows, ALONG), grad=False) + 90 * torch.arange(rows)[:, None]).to(dtype)
        x[-1, :40] = x[-1].max()
        for name in OPERATORS:
            check(name, x.requires_grad_(), 1)
        x = random(x.shape, dtype)
        check_loss(x, targets((rows,), ALONG), label_smoothing=0.1)
        check_stats(x, targets((rows,), ALONG), entropy=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_special_row_leaves_its_neighbours_alone(cpu, name):
    x = random((13, ALONG), grad=False)
    x[0], x[3, 5], x[6, 290], x[9, :200] = torch.nan, torch.inf, torch.nan, -torch.inf
    x[11] = -torch.inf
    check(name, x, 1)


@each_dtype
@pytest.mark.parametrize("classes", [1, 2, 3, 4, 5, 8, 9])
def test_targets_are_chosen_from_a_few_classes(cpu, dtype, classes):
    x, target = random((3, classes, 37), dtype), targets((3, 37), classes)
    target[1, ::3] = -100
    check_loss(x, target)


@pytest.mark.parametrize("dim", [0, 1])
def test_ties_for_the_maximum(cpu, dim):
    check("softmax", torch.randint(-20, 1, (100, 101)).float().requires_grad_(), dim)


def test_special_values_among_held_terms(cpu):
    x = random((5, 1100), grad=False)
    x[0], x[1, :600], x[2, 700], x[3, 900] = -torch.inf, -torch.inf, torch.inf, torch.nan
    for input, dim in [(x, 1), (x.T.contiguous(), 0)]:
        check("softmax", input, dim)
        check("logsumexp", input[:2].requires_grad_() if dim else input, dim)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize(
    ("tokens", "classes"), [(37, 3), (37, 70), (21, 130), (21, ALONG), (3, 5000)]
)
@pytest.mark.parametrize("order", [None, (1, 0)], ids=["rows", "columns"])
def test_a_token_to_a_lane_with_every_option(cpu, dtype, tokens, classes, order):
    x, target = relaid(random((tokens, classes), dtype), order), targets((tokens,), classes)
    target[1] = -100
    check_loss(x, target, weight=torch.rand(classes), label_smoothing=0.1, z_loss=0.01, softcap=5.0)
    mask = kept(tokens, classes).scatter(1, target.clamp(min=0)[:, None], True)
    trained = {"token_weight": random((tokens,)), "scale": torch.tensor(0.7, requires_grad=True)}
    wide = relaid(x.detach().to(torch.promote_types(dtype, torch.float32)).requires_grad_(), order)
    check_options("cross_entropy", wide, target, mask=mask, label_smoothing=0.1, **trained)
    scale = (torch.rand(tokens, dtype=wide.dtype) + 0.5).requires_grad_()
    for picks in (2, 5, 40):
        index = torch.randint(min(classes, 20), (tokens, picks))  # with many repeats
        check_stats(x, index, entropy=True, scale=scale)
        check_stats(x, index.int(), softcap=5.0)
        check_options("token_logprobs", wide, index, ignore_index=2)


@each_dtype
@pytest.mark.parametrize("tokens", [17, 33, 49, 100, 80_003])
def test_groups_abreast(cpu, dtype, tokens):
    x, target = random((3, tokens), dtype).T, targets((tokens,), 3)
    target[-1] = -100
    check_loss(x, target, weight=(torch.rand(3) + 0.5).to(dtype))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_masked_neighbour_costs_a_confident_gradient_no_digits(cpu, dim):
    x = torch.full((100, 100), -30.0).fill_diagonal_(0).requires_grad_()
    mask = kept(100, 100).fill_diagonal_(True)
    result = fusedops.log_softmax(x, dim, mask=mask)
    (gradient,) = torch.autograd.grad(result, x, torch.eye(100))
    expected = (mask.sum(dim) - 1) * torch.tensor(-30.0, dtype=torch.float64).exp()
    torch.testing.assert_close(gradient.diagonal().double(), expected, rtol=1e-5, atol=0)


def test_a_class_that_is_named_very_often_loses_no_digits(cpu):
    x, index = random((2, 300)), torch.tensor([7, 9]).repeat(2, 10_000)
    check_stats(x, index, upstream_like=torch.rand_like)


@each_dtype
def test_heads_of_several_blocks(cpu, dtype):
    for head in (64, 75, 530):
        check_merge(random((3, 19, head), dtype), random((3, 19)))


@each_dtype
def test_short_heads_beside_an_empty_part(cpu, dtype):
    for head in [*range(1, 18), 24, 63]:
        outputs, lses = random((3, 19, head), dtype, grad=False), random((3, 19), grad=False)
        outputs[1, ::2], lses[1, ::2] = torch.nan, -torch.inf
        check_merge(outputs.requires_grad_(), lses.requires_grad_())


def test_rounding_to_bfloat16_keeps_every_nan(cpu):
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert fusedops.logsumexp(nans[:, None], 1, dtype=torch.bfloat16).isnan().all()
