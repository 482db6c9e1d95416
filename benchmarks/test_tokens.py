"""cross_entropy and token_logprobs, forward and backward, against three passes over the logits."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest
import torch
from harness.checks import most_error, step_of, widened
from harness.drawn import formulas
from harness.head_formulas import DETAILS as DETAIL_FORMULAS
from harness.peers import Function, named, peers_of
from harness.report import Race
from harness.timing import batches_of, copy_bandwidth, device_time
from torch import Tensor
from torch.nn import functional

import fusedops

BF16, FP32 = torch.bfloat16, torch.float32
DETAILS = ("argmax", "mean_logit", "log_sum_sq_probs")
FLOATS_A_TOKEN = 16  # of memory beyond the gradient, for each index


@dataclass(frozen=True)
class Case:
    operator: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        dtype = "bf16" if self.dtype == BF16 else "fp32"
        words = [
            f"{name} {'x'.join(map(str, value))}" if name in ("picks", "mask") else name
            for name, value in self.options.items()
        ]
        return " ".join([self.operator, "x".join(map(str, self.shape)), dtype, *words])

    def prepared(self) -> tuple[Tensor, Tensor, dict[str, Any]]:
        logits = torch.randn(self.shape, dtype=self.dtype, device="cuda")
        options = dict(self.options)
        logits = logits[:, :-1] if options.pop("sliced", False) else logits
        is_loss = self.operator == "cross_entropy"
        tokens = list(logits.shape)
        classes = tokens.pop(1 if is_loss else -1)
        index = torch.randint(classes, (*tokens, *options.pop("picks", ())), device="cuda")
        if "weight" in options:
            options["weight"] = torch.rand(classes, device="cuda")
        if options.get("scale") == "token":
            options["scale"] = torch.rand(tokens, device="cuda") + 0.5
        if "token_weight" in options:
            options["token_weight"] = torch.randn(tokens, device="cuda")
        if "mask" in options:
            options["mask"] = torch.rand(options["mask"], device="cuda") < 0.9
            options["mask"].view(-1, classes)[:, 0] = True
            index.zero_()
        return logits, index, options


SHAPES = [((8192, 128256), BF16), ((16384, 50257), BF16), ((16384, 32000), FP32)]
HEADLINE = [Case(name, *each) for name in ("cross_entropy", "token_logprobs") for each in SHAPES]
loss, stats = partial(Case, "cross_entropy"), partial(Case, "token_logprobs")
NEIGHBOURS = [
    loss((8191, 128257), BF16),
    loss((16385, 32003), FP32),
    loss((4096, 262144), BF16),
    loss((65536, 8191), BF16),
    loss((262144, 1000), FP32),
    loss((524288, 1000), BF16),
    loss((2097152, 100), FP32),
    loss((16777216, 10), FP32),
    loss((32, 21, 512, 512), FP32),
    loss((32, 21, 512, 512), BF16),
    loss((8, 150, 512, 512), BF16),
    loss((8192, 128256), BF16, {"label_smoothing": 0.1, "z_loss": 1e-4, "scale": 0.5}),
    loss((8192, 128256), BF16, {"softcap": 30.0}),
    loss((8192, 128256), BF16, {"weight": True}),
    loss((8192, 128256), BF16, {"weight": True, "label_smoothing": 0.1}),
    loss((8192, 128256), BF16, {"token_weight": True}),
    loss((8192, 128256), BF16, {"mask": (128256,)}),
    loss((8192, 128256), BF16, {"mask": (8192, 128256)}),
    loss((16384, 50257), BF16, {"mask": (50257,)}),
    stats((8192, 128256), BF16, {"ignore_index": -100}),
    stats((8192, 128256), BF16, {"details": DETAILS}),
    stats((16384, 50257), BF16, {"details": DETAILS}),
    stats((16384, 32000), FP32, {"details": DETAILS}),
    stats((8192, 128256), BF16, {"scale": "token"}),
    stats((8192, 128256), BF16, {"picks": (32,)}),
    stats((8, 1025, 128256), BF16, {"sliced": True}),
    stats((16, 1025, 50257), BF16, {"sliced": True}),
]


def stats_formula(
    logits: Tensor, index: Tensor, scale: Tensor | None = None, **_: Any
) -> tuple[Tensor, ...]:
    logits = logits.float() if scale is None else logits.float() * scale[..., None]
    lse = logits.logsumexp(-1)
    logprobs = logits - lse[..., None]
    picked = logprobs.gather(-1, index.view(*lse.shape, -1)).view(index.shape)
    return picked, lse, -(logprobs.exp() * logprobs).sum(-1)


def token_stats(logits: Tensor, index: Tensor, **options: Any) -> Any:
    results = fusedops.token_logprobs(logits, index, entropy=True, **options)
    return results[0] if "details" in options else results


LOSS_KERNELS = {
    "Liger": named("liger_kernel.transformers.functional.liger_cross_entropy"),
    "QuACK": named("quack.cross_entropy"),
}
FIVE_CALLS = batches_of(device_time, 5)


def check_details(logits: Tensor, index: Tensor, names: tuple[str, ...]) -> None:
    found = fusedops.token_logprobs(logits, index, entropy=True, details=names)[1]
    wanted = {name: DETAIL_FORMULAS[name](logits.float()) for name in names}
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def measure(race: Race, case: Case, peers: list[str]) -> None:
    logits, index, options = case.prepared()
    if case.operator == "cross_entropy":
        ours, exact = fusedops.cross_entropy, formulas.loss_reference
        functions, upstream = peers_of(peers, functional.cross_entropy, LOSS_KERNELS), None
    else:
        ours, exact, functions = token_stats, stats_formula, peers_of(peers, stats_formula)
        upstream = list(map(torch.randn_like, ours(logits, index, **options)))
    if "details" in options:
        check_details(logits, index, options["details"])
    steps = {
        # Liger-Kernel writes its gradient over the logits.
        name: step_of(
            each,
            [logits.clone() if name == "Liger" else logits],
            index,
            upstream=upstream,
            **options,
        )
        for name, each in {"fusedops": ours, **functions}.items()
    }
    reference = step_of(exact, widened([logits]), index, upstream=upstream, **options)()
    row = race(str(case), steps, reference, FIVE_CALLS, most_error(case.dtype))
    beside = index.nbytes + math.prod(case.options.get("mask", [0]))
    row.aim_at_floor(3 * logits.numel() * logits.itemsize + 2 * beside, copy_bandwidth(), 1.10)
    row.aim_at_peers(1.03)
    row.weigh(steps)
    # The allocator rounds a large block up to 2 MiB.
    row.aim_at_memory((4 * FLOATS_A_TOKEN * index.numel() + (2 << 20)) / 2**30)


@pytest.mark.parametrize("case", HEADLINE, ids=str)
def test_headline(race: Race, case: Case, peers: list[str]) -> None:
    measure(race, case, peers)


@pytest.mark.parametrize("case", NEIGHBOURS, ids=str)
def test_neighbour(race: Race, case: Case) -> None:
    measure(race, case, [])


@pytest.mark.parametrize("picks", [10, 100, 10_000])
def test_many_indices(race: Race, picks: int) -> None:
    case = stats((2048, 128256), BF16, {"picks": (picks,)})
    logits, index, _ = case.prepared()
    functions: dict[str, Function] = {
        "fusedops": lambda x: fusedops.token_logprobs(x, index).logprobs,
        "PyTorch": lambda x: x.log_softmax(1, FP32).gather(1, index),
    }
    step = partial(step_of, upstream=torch.randn(index.shape, device="cuda"))
    steps = {name: step(each, [logits]) for name, each in functions.items()}
    row = race(str(case), steps, step(functions["PyTorch"], [logits.float()])(), FIVE_CALLS)
    row.aim_at_peers(1.03)
    row.weigh(steps)
