"""Ranks that differ in what they are free to, or in a mistake: none may wait for another."""

import itertools
import math
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from inputs import random
from linear_oracle import distance, head, room_for
from meters import counting_products
from ranks.sharded import CLASSES, RANK, SIZE, collectives, compare, shards
from token_oracle import loss_of, stats_of, targets
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import fusedops
from fusedops import distributed
from fusedops._spec import linear
from fusedops._torch.parallel.vocabulary import Vocabulary

IS_LAST = RANK == SIZE - 1
BLOCK, TOKENS, HIDDEN = 8, (3, 13), 16


def small_blocks():
    return mock.patch.object(linear, "BLOCK_TOKENS", BLOCK)


@contextmanager
def unchecked():
    """As on CUDA, where the host does not look at the exchange."""
    with mock.patch.object(Vocabulary, "checks_on_host", lambda *_: False):
        yield


def of_all_ranks(value):
    everyone = [None] * SIZE
    dist.all_gather_object(everyone, value)
    return everyone


def assert_all_report(call, device, error, message, last_knows=False):
    """`call` takes the flag check_targets, and returns a result."""
    with pytest.raises(error, match=message) as caught:
        call(True)
    assert len(set(of_all_ranks(str(caught.value)))) == 1 and "\n" not in str(caught.value)
    assert_unchecked_ranks_report(call, device, error, message, last_knows)


def assert_unchecked_ranks_report(call, device, error, message, last_knows):
    """A rank that knows of its own fault raises, but only once nobody waits for it."""
    if not last_knows:
        assert_all_give_nan(call, device)
        return
    with unchecked() if device == "cpu" else nullcontext(), collectives() as sizes:
        if IS_LAST:
            with pytest.raises(error, match=message):
                call(False)
        else:
            assert call(False).isnan().all()
    assert sizes and of_all_ranks(sizes) == [sizes] * SIZE


def assert_all_give_nan(call, device):
    with unchecked() if device == "cpu" else nullcontext(), collectives() as sizes:
        result = call(False)
        if result.requires_grad:
            result.sum().backward()
    assert result.isnan().all()
    assert of_all_ranks(sizes) == [sizes] * SIZE


def four_forms(input, weight, target, /, **options):
    """Each as a function of check_targets. The last two have none, and raise on the CPU alone."""
    logits = (input @ weight.T).detach().requires_grad_()
    of_head = {key: value for key, value in options.items() if key != "weight"}
    of_logits = {key: value for key, value in of_head.items() if key != "max_workspace_bytes"}
    weights = {"weight": options.get("weight")}
    return {
        "logits": lambda check: distributed.cross_entropy(
            logits, target, check_targets=check, **of_logits, **weights
        ),
        "linear": lambda check: distributed.linear_cross_entropy(
            input, weight, target, check_targets=check, **options
        ),
        "logprobs": lambda _: distributed.token_logprobs(logits, target, **of_logits).logprobs,
        "linear logprobs": lambda _: (
            distributed.linear_token_logprobs(input, weight, target, **of_head).logprobs
        ),
    }


def assert_forms_report(forms, device, error, message, names=None, last_knows=False):
    for name in names or forms:
        if device == "cuda" and "logprobs" in name:
            assert_unchecked_ranks_report(forms[name], device, error, message, last_knows)
        else:
            assert_all_report(forms[name], device, error, message, last_knows)


def ranks_may_differ(device):
    """The last rank differs from the others in one way at a time."""
    ways = ["nothing", "layout", "workspace", "tiny workspace", "frozen", "skips", "mode"]
    ways += [torch.float16, torch.bfloat16]
    input, weight, bias = head(TOKENS, HIDDEN, CLASSES, device=device)
    target = targets(TOKENS, CLASSES, device, ignored=0.3)
    target.view(-1)[BLOCK : 2 * BLOCK] = -100
    whole = [each.detach().double().requires_grad_() for each in (input, weight, bias)]
    exact = loss_of(functional.linear(*whole), target)
    wanted = [exact, *torch.autograd.grad(exact * 0.7, whole)]
    sequences = []
    for (part, where), way in itertools.product(list(shards()), ways):
        mine = way if IS_LAST else None
        own = [input.detach(), weight.detach()[part], bias.detach()[part]]
        if mine == "layout":
            own[0] = own[0].transpose(0, 1).contiguous().transpose(0, 1)
        leaves = [each.requires_grad_() for each in own[: 1 if mine == "frozen" else 3]]
        room = {"workspace": 100, "tiny workspace": 3}.get(mine, 24)
        casts = isinstance(mine, torch.dtype)
        with (
            small_blocks(),
            unchecked(),
            collectives() as sizes,
            torch.autocast(device, mine if casts else None, enabled=casts),
            FlopCounterMode(display=False) if mine == "mode" else nullcontext(),
        ):
            loss = distributed.linear_cross_entropy(
                *own[:2],
                target,
                linear_bias=own[2],
                skip_ignored=mine == "skips",
                max_workspace_bytes=room_for(room, weight[: max(len(own[1]), 64)]),
                **where,
            )
            gradients = [torch.autograd.grad(loss * 0.7, leaves, retain_graph=True) for _ in "12"]
        sequences.append(sizes)
        tolerance = 2e-2 if isinstance(way, torch.dtype) else 2e-6
        for each in gradients:
            places = ..., ..., part, part
            for got, expected, place in zip([loss, *each], wanted, places, strict=False):
                assert distance(got, expected[place]) <= tolerance * expected.norm(), way
    assert all(each == [sequences[0]] * len(sequences) for each in of_all_ranks(sequences))


def ranks_train_one_shard_alone(device):
    input, weight, _ = head(TOKENS, HIDDEN, CLASSES, torch.float64, device)
    target, (part, _) = targets(TOKENS, CLASSES, device), next(shards())
    own, exact = weight.detach()[part].requires_grad_(IS_LAST), loss_of(input @ weight.T, target)
    with small_blocks(), unchecked():
        loss = distributed.linear_cross_entropy(input.detach(), own, target)
    assert distance(loss, exact) < 1e-13 * exact
    if IS_LAST:
        wanted = torch.autograd.grad(exact, weight)[0][part]
        assert distance(torch.autograd.grad(loss, own)[0], wanted) < 1e-13 * wanted.norm()


def ranks_exchange_blocks(device):
    tokens = 2 * linear.BLOCK_TOKENS + 100
    operands = head((tokens,), 8, CLASSES, device=device)[:2]
    for (part, where), (room, passes) in itertools.product(
        list(shards())[:2], [(1300, 3), (500, 4)]
    ):
        target = targets((tokens,), CLASSES, device, ignored=0.1)
        limit = room_for(room, operands[1][part])
        limit += room * 128  # a row of hidden states is padded
        loss = partial(
            distributed.linear_cross_entropy, target=target, max_workspace_bytes=limit, **where
        )
        compare(loss, lambda x, w, t=target: loss_of(x @ w.T, t), operands, [..., part])
        own = operands[1].detach()[part].requires_grad_()
        with collectives() as sizes, FlopCounterMode(display=False) as counter:
            loss(operands[0], own).backward()
        assert sizes == [32 + 20 * 1024, 20 * 1024, 20 * 100, 4 * tokens * 8]
        assert counter.get_total_flops() == passes * 2 * tokens * own.numel()
        if device == "cpu":  # CUDA gives the last few classes products of their own
            with counting_products() as products:
                loss(operands[0], own).backward()
            assert sum(math.prod(shape) for shape in products) == tokens * (
                (passes - 2) * 8 + 2 * len(own)
            )


def ranks_report_uneven_shards(device):
    input, weight, _ = head((39,), HIDDEN, 300 if IS_LAST else 20, device=device)
    target = torch.arange(39, device=device) % 20
    forms = four_forms(input, weight, target, max_workspace_bytes=20_000)
    if SIZE > 1:
        with small_blocks():
            assert_forms_report(forms, device, ValueError, "need vocab_start")


def ranks_report_one_ranks_mistake(device):
    input, weight, _ = head((5,), HIDDEN, 10, device=device)
    target, class_weight = targets((5,), 10, device), torch.ones(10 * SIZE, device=device)
    starts = [(2**50, "each class once"), (2**70, "each class once"), (-(2**70), "vocab_start")]
    starts += [(start, f"vocab_start is {start}: .* rank {SIZE - 1}") for start in (-1, -7)]
    for (start, message), weights in itertools.product(starts, (None, class_weight)):
        own = start if IS_LAST else 10 * RANK
        forms = four_forms(input, weight, target, vocab_start=own, weight=weights)
        assert_forms_report(forms, device, ValueError, message, last_knows=start < 0)

    def with_no_kernel(check):
        logits, own = input.detach()[:, :10].int(), -7 if IS_LAST else 10 * RANK
        options = {"dtype": input.dtype, "vocab_start": own, "check_targets": check}
        return distributed.cross_entropy(logits, target, **options)

    assert_all_report(with_no_kernel, device, ValueError, "vocab_start is -7", last_knows=True)

    forms = four_forms(input, weight, target, max_workspace_bytes=100 if IS_LAST else None)
    message = f"max_workspace_bytes is 100: .* rank {SIZE - 1}"
    names = ["linear", "linear logprobs"]
    for blocks in (nullcontext(), mock.patch.object(linear, "BLOCK_TOKENS", 2)):
        with blocks:
            assert_forms_report(forms, device, ValueError, message, names, last_knows=True)
    forms = four_forms(input, weight, target, weight=class_weight[: 3 if IS_LAST else None])
    assert_forms_report(forms, device, RuntimeError, r"shape \[3\]", ["logits", "linear"])
    forms = four_forms(input, weight, target, num_classes=10 * SIZE + IS_LAST)
    assert_forms_report(forms, device, ValueError, f"num_classes is {10 * SIZE + 1}")
    if SIZE > 1:
        with pytest.raises(RuntimeError, match="input requires grad on rank 0 but not"):
            own = input.detach().requires_grad_(not IS_LAST)
            distributed.linear_cross_entropy(own, weight, target, check_targets=True)


def ranks_an_empty_shard_may_start_anywhere(device):
    logits, target = random((4, 9), device=device), targets((4,), 9, device)
    weight = torch.rand(9, device=device)
    compare(
        lambda x: distributed.cross_entropy(x, target, weight, vocab_start=0 if IS_LAST else 2**50),
        lambda x: loss_of(x, target, weight.double()),
        [logits],
        [(..., slice(0, 9 if IS_LAST else 0))],
    )


def ranks_num_classes(device):
    input, weight, _ = head((3,), HIDDEN, 4, device=device)
    target = targets((3,), 4, device)
    plain, right = (four_forms(input, weight, target, num_classes=n) for n in (None, 4 * SIZE))
    assert all(torch.equal(plain[name](False), right[name](False)) for name in plain)
    wrong = 4 if SIZE > 1 else 5  # as if each rank had passed the whole
    message = f"num_classes is {wrong}: expected {4 * SIZE}"
    assert_forms_report(
        four_forms(input, weight, target, num_classes=wrong), device, ValueError, message
    )

    def of_logits(x, check, classes):
        return distributed.cross_entropy(x, target, num_classes=classes, check_targets=check)

    def of_head(x, check, classes):
        return distributed.linear_cross_entropy(
            x, torch.eye(4, device=device), target, num_classes=classes, check_targets=check
        )

    def batched(function, x, check, classes):
        return torch.func.vmap(lambda each: function(each, check, classes))(x[None])[0]

    def with_no_kernel(x, check, classes):
        return distributed.cross_entropy(
            x.detach().int(), target, dtype=x.dtype, num_classes=classes, check_targets=check
        )

    def with_value(function, x, check, classes):
        return torch.func.grad_and_value(function)(x, check, classes)[1].detach()

    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    routes = [with_no_kernel, partial(batched, with_no_kernel)]
    for function in (of_logits, of_head):
        routes += [partial(batched, function), partial(with_value, function), compiled(function)]
    zeros = torch.zeros(3, 4, device=device, requires_grad=True)
    for route in routes:
        assert route(zeros, False, 4 * SIZE).item() == pytest.approx(math.log(4 * SIZE), rel=1e-6)
        assert_all_report(partial(route, zeros, classes=wrong), device, ValueError, message)
    with pytest.raises(TypeError, match="num_classes"):
        of_logits(zeros, False, 4.0)
    with pytest.raises(ValueError, match="num_classes is -1"):
        of_logits(zeros, False, -1)


def ranks_64_dims(device):
    (part, _), tokens = next(shards()), (2, *[1] * 61, 3)
    input, weight, _ = head((2, 3), 8, CLASSES, torch.float64, device)
    index = targets((2, 3, 2), CLASSES, device)
    target, picks = index[..., 0], index.view(*tokens, 2)

    def ours(x, w):
        x, logits = x.view(*tokens, 8), (x @ w.T).view(*tokens, -1)
        return [
            distributed.linear_cross_entropy(x, w, target.view(tokens)),
            distributed.linear_token_logprobs(x, w, picks).logprobs.view(2, 3, 2),
            distributed.cross_entropy(logits.detach().movedim(-1, 1), target.view(tokens))
            + distributed.linear_cross_entropy(x, w, target.view(tokens), reduction="none").sum(),
        ]

    def theirs(x, w):
        loss = loss_of(x @ w.T, target)
        return [loss, stats_of(x @ w.T, index)[0], loss.detach() + 6 * loss]

    compare(ours, theirs, [input, weight], [..., part])
    compare(
        lambda x: distributed.token_logprobs(x.view(*tokens, -1), picks).logprobs.view(2, 3, 2),
        lambda x: stats_of(x, index)[0],
        [input @ weight.T],
        [(..., part)],
    )
    compare(
        lambda x: distributed.logsumexp(x.view(*tokens, 4)).view(2, 3, 4),
        lambda x: x.logsumexp(0),
        [random((SIZE, 2, 3, 4), torch.float64, device)],
        [RANK],
    )
    compare(
        lambda x, s: distributed.merge_attention(x.view(*tokens, 4), s.view(tokens))[0].view(6, 4),
        lambda x, s: (s.softmax(0)[..., None] * x).sum(0),
        [random((SIZE, 6, 4), torch.float64, device), random((SIZE, 6), torch.float64, device)],
        [RANK, RANK],
    )


def ranks_keep_small_terms(device):
    """One score is 0, and all others are -40."""
    small = math.exp(-40)
    own = torch.tensor([0.0 if IS_LAST else -40.0, -40.0], device=device, requires_grad=True)
    merged = distributed.merge_attention(torch.ones(1, 4, device=device), own[:1])[1]
    for lse in (distributed.logsumexp(own[0]), merged):
        assert lse.item() == pytest.approx((SIZE - 1) * small, rel=1e-5, abs=0)

    expected = pytest.approx((2 * SIZE - 1) * small, rel=1e-5, abs=0)
    if device == "cpu":  # DTensor's own collectives can't take CUDA tensors over gloo
        spread = DTensor.from_local(own.detach(), init_device_mesh(device, (SIZE,)), [Shard(0)])
        assert fusedops.logsumexp(spread, 0).to_local().item() == expected
    target = torch.tensor([2 * SIZE - 2], device=device)
    for logits in (own[None], own[None].detach().int()):  # by the kernels, and composed
        assert distributed.cross_entropy(logits, target, dtype=own.dtype).item() == expected
    # The second derivative along the target's logit, which is composed too, is p (1 - p).
    (slope,) = torch.autograd.grad(
        distributed.cross_entropy(own[None], target), own, create_graph=True
    )
    (curvature,) = torch.autograd.grad(slope[0] * IS_LAST, own)
    assert not IS_LAST or curvature[0].item() == expected
