"""merge_attention's results, on each back end and with each kernel."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import layouts, random, relaid
from merge_oracle import check_merge
from oracle import DTYPES, assert_within, exact

import fusedops
from fusedops import _plans

INF, NAN = math.inf, math.nan


def parts_of(shape, dtype=torch.bfloat16, device="cpu", grad=True):
    """Stacked first, with about a fifth of them empty and full of NaN."""
    outputs, lses = random(shape, dtype, grad=False), random(shape[:-1], grad=False)
    empty = torch.rand(shape[:-1]) < 0.2
    lses = torch.where(empty, lses * INF, lses)
    outputs = torch.where(empty[..., None], NAN, outputs)
    return [each.to(device).requires_grad_(grad) for each in (outputs, lses)]


def listed(stack):
    return [each.detach().clone().requires_grad_(stack.requires_grad) for each in stack]


@settings(max_examples=200)
@given(data=st.data())
def test_any_layout(device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    rows = draw(st.lists(st.sampled_from([1, 2, 3, 5, 0]), max_size=3))
    head = draw(st.sampled_from([8, 64, 96, 128, 1, 3, 4, 20, 33, 264, 0]))
    count = draw(st.sampled_from([2, 1, 3, 4, 5, 9, 17]))
    outputs, lses = parts_of((count, *rows, head), draw(st.sampled_from(DTYPES)), device)
    lses = lses.detach().to(draw(st.just(torch.float32) | st.sampled_from(DTYPES)))

    def awkward(tensor):
        tensor = tensor.detach().requires_grad_(draw(st.booleans()))
        return relaid(tensor, **draw(layouts(tensor.ndim))) if draw(st.booleans()) else tensor

    options = {"base": draw(st.sampled_from([math.e, 2, 10.0]))}
    if draw(st.booleans()):
        options["dim"] = dim = draw(st.integers(0, len(rows)))
        outputs, lses = (awkward(each.movedim(0, dim).contiguous()) for each in (outputs, lses))
    else:
        outputs, lses = ([awkward(part) for part in each] for each in (outputs, lses))
        outputs[0] = (
            outputs[0].detach().to(draw(st.sampled_from([outputs[0].dtype, torch.float32])))
        )
    with _plans.forced(lanes=draw(st.sampled_from([0, 1, 2, 8]))):
        check_merge(
            outputs, lses, upstream_like=lambda y: awkward(torch.randn_like(y)).detach(), **options
        )


@pytest.mark.sanitize
@pytest.mark.parametrize("lanes", [1, 4, 16])
@pytest.mark.parametrize(
    "shape", [(2, 37, 128), (7, 3, 5, 96), (41, 2, 8), (3, 2, 2504), (5, 9, 37)]
)
def test_each_kernel(kernel_device, shape, lanes):
    for dtype, access in [
        *[(each, "vector") for each in DTYPES[:3]],
        (DTYPES[1], "general"),
        (DTYPES[3], "wide"),
    ]:
        outputs, lses = parts_of(shape, dtype, kernel_device)
        with _plans.forced(access=access, lanes=lanes):
            check_merge(outputs.detach(), lses.detach())
            assert _plans.last()["lanes"] == lanes
            assert _plans.last()["access"] == access or shape[-1] % 8
            check_merge(outputs, lses)


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [128, 300])
def test_long_lists(device, count):
    outputs, lses = map(listed, parts_of((count, 3, 2, 16), device=device, grad=False))
    with _plans.forced():
        check_merge(outputs, lses)
        assert count > 128 or _plans.last()["workspace_bytes"] == 0
    outputs[1] = relaid(outputs[1].float().requires_grad_(), order=[1, 0, 2])
    lses[-1].requires_grad_()
    check_merge(outputs, lses)


@pytest.mark.sanitize
@pytest.mark.parametrize("head", [64, 5000])
def test_accumulating_in_place(device, head):
    """An fp32 state takes 16-bit parts that cover ever fewer tokens, as in a causal ring."""
    outputs, lses = parts_of((3, 6, 2, head), device=device, grad=False)
    total = torch.full((6, 2, head), NAN, device=device)
    total_lse = torch.full((2, 6), -INF, device=device).T
    for step, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        lse[: 2 * step] = -INF
        state = total[2 * step :], total_lse[2 * step :]
        results = check_merge(
            [state[0], output[2 * step :]], [state[1], lse[2 * step :]], out=state
        )
        assert results[0] is state[0] and results[1] is state[1]
    expected = fusedops.merge_attention(outputs.double(), lses)
    assert_within(total, exact(expected[0]), 1e-6 * exact(outputs).nan_to_num(0).abs().amax(0))


@pytest.mark.sanitize
@pytest.mark.parametrize("lanes", [1, 4])
def test_out_may_be_one_of_a_stack(device, lanes):
    outputs, lses = parts_of((5, 7, 1200), device=device, grad=False)
    with _plans.forced(lanes=lanes):
        check_merge(outputs, lses, out=(outputs[2], lses[2]))


@pytest.mark.parametrize("marker", [-INF, INF])
def test_empty_parts(device, marker):
    outputs = torch.full((2, 3, 8), NAN, device=device, requires_grad=True)
    lses = torch.full((2, 3), marker, device=device, requires_grad=True)
    results = output, lse = fusedops.merge_attention(outputs, lses)
    assert (output == 0).all() and (lse == -INF).all()
    torch.autograd.backward(results, [torch.full_like(each, NAN) for each in results])
    assert (outputs.grad == 0).all() and (lses.grad == 0).all()


def test_no_parts(device):
    output, lse = check_merge(random((0, 3, 8), device=device), random((0, 3), device=device))
    assert (output == 0).all() and (lse == -INF).all()


def test_nan_lse(device):
    lses = torch.tensor([[NAN, NAN, 0], [0, -INF, 0]], device=device)
    output, lse = fusedops.merge_attention(torch.ones(2, 3, 8, device=device), lses)
    assert output[:2].isnan().all() and lse[:2].isnan().all() and (output[2] == 1).all()


def test_base_2(device):
    outputs, lses = torch.tensor([[0.0], [3]], device=device), torch.tensor([0.0, 1], device=device)
    output, lse = fusedops.merge_attention(outputs, lses, base=2)
    assert output.item() == pytest.approx(2, rel=3e-7)
    assert lse.item() == pytest.approx(1.584963, rel=5e-7)


@pytest.mark.parametrize("value", [1e8, -1e10, -3.4e38])
def test_large_equal_lses_share_evenly(device, value):
    outputs = random((4, 2, 8), device=device)
    output, _ = check_merge(outputs, torch.full((4, 2), value, device=device, requires_grad=True))
    assert_within(output, exact(outputs).mean(0), 1e-6 * exact(outputs).abs().amax(0))


def test_upstream_of_stride_0_or_absent(device):
    outputs, lses = parts_of((3, 5, 16), torch.float32, device)
    check_merge(outputs, lses, upstream_like=lambda y: y.new_ones(()).expand(y.shape))
    fusedops.merge_attention(outputs, lses)[1].sum().backward()
    assert (outputs.grad == 0).all() and lses.grad.isfinite().all()


def test_offsets_past_32_bits(device, far_apart):
    outputs = far_apart(device, 1000)
    check_merge(outputs, random((2,), device=device, grad=False))
    check_merge(outputs.expand(3, 2, 1000), random((3, 2), device=device, grad=False))


def test_dtypes(real_device):
    outputs, lses = parts_of((2, 3, 8), device=real_device, grad=False)
    for parts, expected in [
        (outputs, (torch.bfloat16, torch.float32)),
        (outputs.double(), (torch.float64, torch.float64)),
        ([outputs[0], outputs[1].half()], (torch.float32, torch.float32)),
        (outputs.nan_to_num().long(), (torch.float32, torch.float32)),
    ]:
        results = check_merge(parts, lses if torch.is_tensor(parts) else list(lses))
        assert tuple(each.dtype for each in results) == expected
    with torch.autocast(real_device, torch.bfloat16):
        wanted = torch.float32 if real_device == "cuda" else torch.bfloat16
        assert fusedops.merge_attention(outputs, lses)[0].dtype == wanted


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 2000, 8, 128), (16, 64, 32, 128), (200, 1, 32, 128)])
def test_large_and_in_a_graph(shape):
    outputs, lses = parts_of(shape, device="cuda")
    expected = check_merge(outputs, lses)
    lists = [list(each.detach()) for each in (outputs, lses)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [
            fusedops.merge_attention(outputs.detach(), lses.detach()),
            fusedops.merge_attention(*lists),
        ]
    graph.replay()
    assert all(map(torch.equal, captured[0], expected))
    assert all(map(torch.equal, captured[1], fusedops.merge_attention(*lists)))


@pytest.mark.gpu
def test_flash_attention_in_parts():
    q, k, v = torch.randn(3, 2, 4, 768, 64, device="cuda", dtype=torch.float16)
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    parts = [
        flash(q, keys, values)[:2]
        for keys, values in zip(k.chunk(3, 2), v.chunk(3, 2), strict=True)
    ]
    output, lse = check_merge(*zip(*parts, strict=True))
    scores = q.double() @ k.double().mT / 8
    expected = scores.softmax(-1) @ v.double()
    assert torch.dist(output, expected) < 1e-3 * expected.norm()
    torch.testing.assert_close(lse.double(), scores.logsumexp(-1), rtol=1e-5, atol=0)
