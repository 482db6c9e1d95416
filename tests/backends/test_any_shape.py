"""Each strategy on drawn shapes, alignments and options, with every kind of plan forced."""

import math
import os
from random import Random

import pytest
import torch
from inputs import random, relaid
from option_oracle import check_options
from oracle import DTYPES, OPERATORS, check
from token_oracle import check_loss, check_stats, targets
from weighted_oracle import check_weighted, draw_terms

import fusedops
from fusedops import _plans, special

pytestmark = pytest.mark.sanitize

SEEDS = range(int(os.environ.get("FUSEDOPS_PLAN_SEEDS", "2")))
DRAWS = 12
MOST_ELEMENTS = 12_000


def draw_shape(rng, ndim):
    shape = []
    for _ in range(ndim):
        most = max(min(MOST_ELEMENTS // math.prod(shape), 3000), 2)
        size = round(math.exp(rng.uniform(math.log(2), math.log(most))))
        shape.append(size // 8 * 8 if size >= 8 and rng.random() < 0.4 else size)
    rng.shuffle(shape)
    return tuple(shape)


def draw_layout(rng, values):
    ndim = values.ndim
    return relaid(
        values,
        order=rng.sample(range(ndim), ndim) if rng.random() < 0.3 else None,
        steps=rng.choices([1, 1, 2], k=ndim) if rng.random() < 0.1 else None,
        pads=rng.choices([0, 1, 8, 21], k=ndim) if rng.random() < 0.3 else None,
        offset=rng.choice([0, 0, 0, 1, 3]),
    )


def draw_plan(rng, strategy):
    choices = {
        "threads": [32, 64, 256],
        "lanes": [1, 2, 3, 8, 32],
        "thread_bytes": [16, 40, 100, 400],
        "splits": [1, 2, 5],
        "join": ["cluster", "grid"],
        "max_cluster": [1],
    }
    drawn = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.3}
    return {"strategy": strategy, **drawn}


def broadcast_shape(rng, shape):
    return tuple(size if rng.random() < 0.5 else 1 for size in shape)


def spoil(rng, values):
    """Puts a few special values in."""
    for value in rng.choices([-math.inf, -math.inf, math.inf, math.nan], k=3):
        values.detach()[tuple(rng.randrange(size) for size in values.shape)] = value
    return values


def run_draws(strategy, seed, run_one):
    """`run_one` checks a draw, and returns a call whose plan should often be the strategy's."""
    served = 0
    for draw in range(seed * DRAWS, (seed + 1) * DRAWS):
        rng = Random(draw)
        plan = draw_plan(rng, strategy)
        with _plans.forced(**plan):
            try:
                run_one(rng)()
            except (AssertionError, RuntimeError) as error:
                raise AssertionError(f"draw {draw}, {plan}: {_plans.last()}") from error
            served += _plans.last()["strategy"] == strategy
    assert served >= DRAWS // 3


def draw_suited(rng, strategy, dtype, device):
    """An input, with its axis on dim 1, of a kind that the strategy takes."""
    longest = {"registers": 16, "packed": 130, "short_rows": 500}.get(strategy, 3000)
    length = round(math.exp(rng.uniform(math.log(2), math.log(longest))))
    if strategy == "short_rows" or (length > 8 and rng.random() < 0.4):
        length = max(length // 8, 1) * 8
    along = strategy in ("rows", "short_rows") or (strategy == "packed" and rng.random() < 0.4)
    slices = rng.randint(3, max(MOST_ELEMENTS // length, 40 if strategy == "panels" else 5))
    if slices > 8 and rng.random() < 0.4:
        slices = slices // 8 * 8
    if along:
        offset = rng.choice([0, 0, 8, 3]) if strategy == "rows" else 0
        return relaid(random((slices, length), dtype, device), offset=offset)
    if rng.random() < 0.4:
        return random((length, slices), dtype, device, grad=False).T.requires_grad_()
    inner = rng.randint(2, 7) if strategy == "packed" else slices // rng.choice([1, 1, 3]) + 1
    return random((max(slices // inner, 1), length, inner), dtype, device)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("strategy", ["registers", "packed", "short_rows", "rows", "panels"])
def test_slices_with_shared_options(kernel_device, strategy, seed):
    def run_one(rng):
        name, dtype = rng.choice(OPERATORS), rng.choice(DTYPES[:3])
        input = draw_suited(rng, strategy, dtype, kernel_device)
        along = (input.shape[1], *[1] * (input.ndim - 2))
        if input.ndim == 3 and strategy != "packed" and rng.random() < 0.3:
            along = (len(input), *along)
        offset = rng.choice([0, 1, 2, 3]) if strategy != "short_rows" else 0
        options = {"scale": 0.4} if rng.random() < 0.4 else {}
        if rng.random() < 0.4:
            kind = dtype if "rows" in strategy else rng.choice(DTYPES[:3])
            bias = random(along, kind, kernel_device, grad=False)
            options.update(bias=relaid(bias, offset=offset), dtype=dtype)
        if rng.random() < 0.4:
            mask = (torch.rand(along) < 0.8).to(kernel_device)
            options["mask"] = relaid(mask, offset=offset)
            input.detach().masked_fill_(~mask, math.nan)
            if "bias" in options:
                options["bias"].masked_fill_(~mask, math.inf)
        if rng.random() < 0.2:
            input = spoil(rng, input).detach()
        check(name, input, 1, **options)
        return lambda: getattr(fusedops, name)(input, 1, **options)

    run_draws(strategy, seed, run_one)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "strategy", ["registers", "packed", "short_rows", "rows", "columns", "panels", "staged"]
)
def test_weights(kernel_device, strategy, seed):
    def run_one(rng):
        dtype = rng.choice(DTYPES[:3])
        a = draw_suited(rng, strategy, dtype, kernel_device).detach()
        shape = (a.shape[1], *[1] * (a.ndim - 2))
        if rng.random() < (0.7 if strategy in ("rows", "columns", "staged") else 0.2):
            shape = rng.choice([a.shape, broadcast_shape(rng, a.shape)])
        kind = dtype if "rows" in strategy else rng.choice(DTYPES[:3])
        _, b = draw_terms(kernel_device, shape, dtype=kind, trained=False)
        b = relaid(b, offset=rng.choice([0, 0, 3]) if strategy != "short_rows" else 0)
        a.masked_fill_(b == 0, math.nan)
        check_weighted(a, b, 1)
        return lambda: special.logsumexp(a, 1, b)

    run_draws(strategy, seed, run_one)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("strategy", ["packed", "panels"])
def test_usual_tokens(kernel_device, strategy, seed):
    def run_one(rng):
        logits = draw_suited(rng, strategy, rng.choice(DTYPES[:3]), kernel_device)
        if strategy == "packed" and rng.random() < 0.4:
            logits = draw_layout(rng, logits)
        classes = logits.shape[1]
        target = targets(logits.shape[:1] + logits.shape[2:], classes, kernel_device, ignored=0.2)
        target.view(-1)[0] = 0
        options = {"scale": 0.6} if rng.random() < 0.3 else {}
        if strategy == "panels" and rng.random() < 0.3:
            last, index = logits.movedim(1, -1), target.clamp(min=0)
            check_stats(last, index, entropy=rng.random() < 0.5, **options)
            return lambda: fusedops.token_logprobs(last, index)
        logits.detach().masked_fill_((target == -100).unsqueeze(1), math.nan)
        options["reduction"] = rng.choice(["mean", "sum", "none"])
        if rng.random() < 0.3:
            options["weight"] = (torch.rand(classes) + 0.1).to(kernel_device, logits.dtype)
        elif rng.random() < 0.5:
            options["label_smoothing"] = 0.1
        check_loss(logits, target, **options)
        return lambda: fusedops.cross_entropy(logits, target, **options)

    run_draws(strategy, seed, run_one)


@pytest.mark.parametrize("seed", SEEDS)
def test_staged_slices(kernel_device, seed):
    def run_one(rng):
        name, shape = rng.choice(OPERATORS), draw_shape(rng, rng.choice([2, 2, 3, 3, 4]))
        dim = rng.randrange(len(shape))
        if name == "logsumexp" and len(shape) > 2 and rng.random() < 0.3:
            dim = tuple(sorted(rng.sample(range(len(shape)), 2)))

        def operand(shape, grad=False):
            return draw_layout(rng, random(shape, rng.choice(DTYPES[:3]), kernel_device, grad))

        options = {}
        if rng.random() < 0.4:
            options["scale"] = rng.choice([0.4, -1.5, operand(broadcast_shape(rng, shape))])
        if rng.random() < 0.4:
            options["bias"] = operand(broadcast_shape(rng, shape))
        if rng.random() < 0.4:
            mask = torch.rand(broadcast_shape(rng, shape)) < 0.8
            options["mask"] = draw_layout(rng, mask.to(kernel_device))
        if rng.random() < 0.2:
            options["dtype"] = rng.choice(DTYPES[:3])
        input = random(shape, rng.choice(DTYPES[:3]), kernel_device)
        if rng.random() < 0.2:
            input = spoil(rng, input).detach()
        input = draw_layout(rng, input)
        check(name, input, dim, **options)
        return lambda: getattr(fusedops, name)(input, dim, **options)

    run_draws("staged", seed, run_one)


@pytest.mark.parametrize("seed", SEEDS)
def test_staged_tokens(kernel_device, seed):
    def run_one(rng):
        shape = draw_shape(rng, rng.choice([2, 2, 3, 4]))
        classes, tokens = shape[1], shape[:1] + shape[2:]
        logits = draw_layout(rng, random(shape, rng.choice(DTYPES[:3]), kernel_device))
        index_dtype = rng.choice([torch.int64, torch.int32])
        target = targets(tokens, classes, kernel_device, ignored=0.2, dtype=index_dtype)
        options = {"scale": 0.6} if rng.random() < 0.3 else {}
        if rng.random() < 0.3:
            entropy = rng.random() < 0.5
            check_stats(logits.movedim(1, -1), target.clamp(min=0), entropy=entropy, **options)
            return lambda: None
        target.view(-1)[0] = 0
        options["reduction"] = rng.choice(["mean", "sum", "none"])
        if rng.random() < 0.4:
            options["weight"] = (torch.rand(classes) + 0.1).to(kernel_device, logits.dtype)
        if rng.random() < 0.2:
            options["z_loss"] = 0.01
        if rng.random() < 0.25:
            mask = torch.rand(broadcast_shape(rng, shape)) < 0.9
            mask = mask.expand(shape).clone() if mask.numel() == 1 else mask
            mask.select(1, 0).fill_(True)
            options["mask"] = mask.to(kernel_device)
            kept = options["mask"].expand(shape).gather(1, target.clamp(min=0).long().unsqueeze(1))
            options["token_weight"] = random(tokens, device=kernel_device)
            check_options("cross_entropy", logits, target * kept.squeeze(1), **options)
            return lambda: None
        if rng.random() < 0.4:
            options["label_smoothing"] = 0.1
        check_loss(logits, target, **options)
        return lambda: None

    run_draws("staged", seed, run_one)


@pytest.mark.parametrize("strategy", ["packed", "panels", "staged"])
@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (3, 1), (1, 0), (1, 5)])
def test_tokens_may_share_logits(kernel_device, strategy, strides):
    """A kernel hides each target where it has copied it, which no other token may see."""
    logits = random((400,), device=kernel_device, grad=False).as_strided((70, 9), strides)
    with _plans.forced(strategy=strategy):
        check_loss(logits, targets((70,), 9, kernel_device), reduction="none")


@pytest.mark.parametrize("strategy", ["packed", "panels", "staged", "rows"])
@pytest.mark.parametrize(("shape", "dim"), [((37, 141), 0), ((37, 144), 0), ((40, 141), 1)])
def test_in_place(kernel_device, strategy, shape, dim):
    input = random(shape, torch.bfloat16, kernel_device, grad=False)
    with _plans.forced(strategy=strategy, threads=32):
        expected = check("softmax", input, dim, scale=0.7)
        fusedops.softmax(input, dim, scale=0.7, out=input)
    torch.testing.assert_close(input, expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("length", [24, 32, 36])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_packed_rows_of_whole_vectors(kernel_device, dtype, length, is_transposed):
    input = relaid(
        random((301, length), dtype, kernel_device), order=[1, 0] if is_transposed else None
    )
    mask = (torch.rand(length) < 0.8).to(kernel_device)
    with _plans.forced(strategy="packed", lanes=1):
        check("softmax", input, 1, mask=mask)
        fusedops.softmax(input, 1, mask=mask)
        assert _plans.last()["strategy"] == "packed"


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("layout", ["across", "transposed"])
@pytest.mark.parametrize("has_options", [False, True])
def test_tall_panels_merge_their_sums_once(kernel_device, name, dtype, layout, has_options):
    """With options, a block has more rows than its threads fetch shifts for at once."""
    input, options = random((2, 531, 61), dtype, kernel_device), {}
    if layout == "transposed":
        input = input.detach()[1].T.requires_grad_()
    if has_options:
        along = (531, *[1] * (input.ndim - 2))
        bias = random(along, dtype, kernel_device, grad=False)
        options = {"scale": 0.7, "bias": bias, "mask": bias > -1}
    workspaces = []
    for thread_bytes in (64, 1024):
        plan = {"threads": 32, "splits": 2, "join": "grid", "thread_bytes": thread_bytes}
        with _plans.forced(strategy="panels", **plan):
            check(name, input, 1, **options)
            getattr(fusedops, name)(input, 1, **options)
            workspaces.append(_plans.last()["workspace_bytes"])
    assert 2 * workspaces[0] == 3 * workspaces[1] > 0  # two partial sums a slice, and their total
