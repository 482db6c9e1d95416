"""fusedops.distributed against the unsharded float64 result."""

import itertools
import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from inputs import random
from linear_oracle import distance, head
from meters import counting_products
from token_cases import LOSS_OPTIONS, loss_options
from token_oracle import confident, loss_of, stats_of, targets
from torch.nn import functional

from fusedops import distributed

RANK, SIZE = dist.get_rank(), dist.get_world_size()
CLASSES = 222
TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.bfloat16: 1e-2}


def shards():
    """Equal, uneven and out of rank order, and with an empty one: a slice and its keywords."""
    width = CLASSES // SIZE
    yield slice(RANK * width, (RANK + 1) * width), {}
    for cuts, place in (([5, 140], SIZE - 1 - RANK), ([0, 77], RANK)):
        bounds = [0, *cuts[: SIZE - 1], CLASSES]
        yield slice(*bounds[place : place + 2]), {"vocab_start": bounds[place]}


def assert_same_on_all_ranks(values):
    everyone = [None] * SIZE
    dist.all_gather_object(everyone, values.detach().double().cpu())
    assert all(torch.equal(each, everyone[0]) for each in everyone)


def compare(ours, theirs, operands, parts, order=1):
    """`parts` indexes this rank's share of each operand: ... for one that all ranks have whole."""
    own = [each.detach()[part].requires_grad_() for each, part in zip(operands, parts, strict=True)]
    whole = [each.detach().double().requires_grad_() for each in operands]
    results, expected = (
        [each for each in ([values] if torch.is_tensor(values) else values) if each is not None]
        for values in (ours(*own), theirs(*whole))
    )
    tolerance, places = TOLERANCES[operands[0].dtype], [...] * len(results)
    for step in range(order + 1):
        for result, wanted, place in zip(results, expected, places, strict=True):
            assert result.shape == wanted[place].shape
            assert distance(result, wanted[place]) <= tolerance * wanted.norm()
            if place is ...:
                assert_same_on_all_ranks(result)
        if step < order:
            upstream = [
                torch.randn_like(a).to(b.dtype) for a, b in zip(expected, results, strict=True)
            ]
            shares = [each[place] for each, place in zip(upstream, places, strict=True)]
            again = step + 1 < order
            results = torch.autograd.grad(results, own, shares, create_graph=again)
            expected = torch.autograd.grad(
                expected, whole, [each.double() for each in upstream], create_graph=again
            )
            places = parts


def in_float64(options):
    return {k: v.double() if torch.is_tensor(v) else v for k, v in options.items()}


@contextmanager
def collectives():
    """Lists how many bytes this rank gives to each."""
    sizes = []

    def watched(name, at):
        real = getattr(dist, name)

        def call(*args, **keywords):
            sizes.append(args[at].nbytes)
            return real(*args, **keywords)

        return mock.patch.object(dist, name, call)

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with watched("all_reduce", 0), watched(gather, 1):
        yield sizes


def ranks_logsumexp(device):
    for dtype, shape in itertools.product(TOLERANCES, [(), (4, 33), (0,)]):
        order = 2 if dtype == torch.float64 and shape == (4, 33) else 1
        operands = [random((SIZE, *shape), dtype, device)]
        compare(distributed.logsumexp, lambda x: x.logsumexp(0), operands, [RANK], order)
    x = torch.tensor([1e8, -math.inf], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(distributed.logsumexp(x).sum(), x)
    assert gradient.tolist() == pytest.approx([1 / SIZE, 0], rel=1e-6)


def ranks_merge_attention(device):
    for dtype, base in itertools.product(TOLERANCES, (math.e, 2)):

        def formula(outputs, lses, base=base):
            scores = lses * math.log(base)
            return (scores.softmax(0)[..., None] * outputs).sum(0), scores.logsumexp(0) / math.log(
                base
            )

        operands = random((SIZE, 5, 3, 16), dtype, device), random((SIZE, 5, 3), dtype, device)
        merge = partial(distributed.merge_attention, base=base)
        compare(merge, formula, operands, [RANK, RANK], 2 if dtype == torch.float64 else 1)


def ranks_merge_empty_parts(device):
    # Token 0 has a part on the last rank alone, and token 1 on none.
    is_empty = torch.tensor([RANK < SIZE - 1, True], device=device)
    lse = torch.where(is_empty, math.inf if RANK % 2 else -math.inf, 3.0).requires_grad_()
    output = torch.where(is_empty, math.nan, 7.0)[:, None].repeat(1, 4).requires_grad_()
    with collectives() as sizes:
        merged, merged_lse = distributed.merge_attention(output, lse)
    assert sizes == [lse.nbytes, output.nbytes]
    assert merged.tolist() == [[7] * 4, [0] * 4] and merged_lse.tolist() == [3, -math.inf]
    gradients = torch.autograd.grad(merged.sum() + merged_lse.sum(), (output, lse))
    assert gradients[0][:, 0].tolist() == gradients[1].tolist() == (~is_empty).tolist()


def ranks_cross_entropy(device):
    for (part, where), dtype, options in itertools.product(shards(), TOLERANCES, LOSS_OPTIONS):
        target = targets((4, 3), CLASSES, device, ignored=0.2)
        options = loss_options(options, CLASSES, device, dtype)
        compare(
            partial(distributed.cross_entropy, target=target, **options, **where),
            lambda x, t=target, o=options: loss_of(x.transpose(1, 2), t, **in_float64(o)),
            [random((4, CLASSES, 3), dtype, device)],
            [(slice(None), part)],
            2 if dtype == torch.float64 else 1,
        )


def ranks_confident_prediction(device):
    target = targets((6,), CLASSES, device)
    logits = confident(random((6, CLASSES), device=device), target)
    for part, where in shards():
        ours = partial(distributed.cross_entropy, target=target, **where)
        compare(ours, partial(loss_of, target=target), [logits], [(..., part)])


def ranks_token_logprobs(device):
    for (part, where), dtype, picks in itertools.product(shards(), TOLERANCES, [(), (4,)]):
        index, options = targets((2, 3, *picks), CLASSES, device), {"softcap": 9.0, "entropy": True}
        compare(
            lambda x, s, i=index, o=options | where: distributed.token_logprobs(x, i, scale=s, **o),
            lambda x, s, i=index, o=options: stats_of(x, i, s, **o),
            [random((2, 3, CLASSES), dtype, device), torch.rand(2, 3).to(device, dtype) + 0.5],
            [(..., part), ...],
            2 if dtype == torch.float64 else 1,
        )


def ranks_linear_forms(device):
    cases = itertools.product(shards(), TOLERANCES, [(0, False), (2, True), (4, False), (5, True)])
    for (part, where), dtype, (chosen, skip_ignored) in cases:
        target = targets((3, 9), CLASSES, device, ignored=0.3)
        options = loss_options(LOSS_OPTIONS[chosen], CLASSES, device, dtype)
        extra = {**where, "max_workspace_bytes": 3000 * dtype.itemsize}
        loss = partial(
            distributed.linear_cross_entropy, skip_ignored=skip_ignored, **options, **extra
        )
        stats = partial(distributed.linear_token_logprobs, entropy=True, **extra)
        given = (
            head((3, 9), 16, CLASSES, dtype, device),
            [..., part, part],
            2 if dtype == torch.float64 else 1,
        )
        compare(
            lambda x, w, b, f=loss, t=target: f(x, w, t, linear_bias=b),
            lambda *own, t=target, o=options: loss_of(functional.linear(*own), t, **in_float64(o)),
            *given,
        )
        compare(
            lambda x, w, b, f=stats, t=target: f(x, w, t.abs(), linear_bias=b),
            lambda *own, t=target: stats_of(functional.linear(*own), t.abs(), entropy=True),
            *given,
        )


def ranks_costs(device):
    logits, target = random((50, 64), device=device), targets((50,), 64 * SIZE, device)
    with collectives() as sizes:
        distributed.cross_entropy(logits, target, label_smoothing=0.1).backward()
        distributed.token_logprobs(logits, target, entropy=True).entropy.sum().backward()
    assert sizes == [32 + 50 * 5 * 4] * 2
    with counting_products() as products:
        distributed.linear_cross_entropy(*head((50,), 8, 64, device=device)[:2], target).backward()
    assert len(products) == 3


def ranks_all_tokens_ignored(device):
    input, weight, _ = head((4,), 8, 10, device=device)
    target = torch.full((4,), -100, device=device)
    for loss in (
        distributed.cross_entropy(input @ weight.T, target),
        distributed.linear_cross_entropy(input, weight, target, skip_ignored=True),
    ):
        assert loss.isnan()
        assert all(each.eq(0).all() for each in torch.autograd.grad(loss, (input, weight)))


def ranks_all_report_bad_input(device):
    input, weight, _ = head((3,), 8, 10, device=device)
    good, bad = torch.tensor([[0, 1, 2], [0, 10 * SIZE, 2]], device=device)
    functions = (
        partial(distributed.cross_entropy, input @ weight.T),
        partial(distributed.linear_cross_entropy, input, weight),
    )
    cases = [
        (bad, {}, IndexError, rf"target\[1\] is {10 * SIZE}"),
        (
            good,
            {"weight": torch.ones(10 * SIZE - 1, device=device)},
            RuntimeError,
            "weight has shape",
        ),
        (good, {"vocab_start": 11 * RANK + 1}, ValueError, "each class once"),
    ]
    for function, (target, options, error, message) in itertools.product(functions, cases):
        with pytest.raises(error, match=message):
            function(target, check_targets=device == "cuda", **options)
        assert device == "cpu" or function(target, **options).isnan()
    if SIZE > 1:
        with pytest.raises(ValueError, match="need vocab_start"):
            distributed.linear_cross_entropy(input, weight[RANK:], good, check_targets=True)
    with pytest.raises(TypeError, match="group is of type str"):
        distributed.logsumexp(input, "world")
    assert all(function(good).isfinite() for function in functions)


def ranks_in_a_smaller_group(device):
    members = list(range(SIZE // 2, SIZE))
    group = dist.new_group(members)
    if RANK in members:
        zeros, target = torch.zeros(2, 5, device=device), torch.tensor([0, 4], device=device)
        loss = distributed.cross_entropy(zeros, target, group=group)
        assert loss.item() == pytest.approx(math.log(5 * len(members)), rel=1e-6)


def ranks_compile_and_transform(device):
    target, (part, _) = targets((6,), CLASSES, device), next(shards())

    def ours(x, w):
        loss = distributed.linear_cross_entropy(x, w, target)
        return (
            loss
            + distributed.logsumexp((x @ w.T).logsumexp(1))
            + distributed.cross_entropy(x @ w.T, target)
        )

    def theirs(x, w):
        return 2 * loss_of(x @ w.T, target) + (x @ w.T).logsumexp(1)

    operands = head((6,), 8, CLASSES, torch.float64, device)[:2]
    for function in (
        torch.compile(ours, fullgraph=True, backend="aot_eager"),
        lambda x, w: torch.func.vmap(ours, (0, None))(torch.stack([x, -x]), w)[0],
    ):
        x = operands[0].detach()
        compare(partial(function, x), partial(theirs, x), operands[1:], [part])


def ranks_opcheck(device):
    group, ops = dist.group.WORLD.group_name, torch.ops.fusedops
    for operator in (ops.gathered, ops.own_part, ops.summed, ops.shared):
        torch.library.opcheck(operator, (random((SIZE, 3), torch.float64, device), group))


def ranks_wait_for_nothing(device):
    if dist.get_backend() != "nccl":
        return
    input, weight, _ = head((4,), 8, 10, device=device)
    target = targets((4,), 10, device)
    torch.cuda.set_sync_debug_mode("error")
    loss = distributed.linear_cross_entropy(input, weight, target)
    (loss + distributed.cross_entropy(input @ weight.T, target, vocab_start=10 * RANK)).backward()
    torch.cuda.set_sync_debug_mode("default")
    assert weight.grad.isfinite().all()
