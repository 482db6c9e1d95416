"""cross_entropy and token_logprobs, forward and backward, against three passes over the logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest
import torch
from harness.peers import compiled, is_installed
from harness.report import Row
from harness.timing import copy_bandwidth, device_time, extra_gibibytes
from harness.workloads import Function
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

    def prepared(self) -> tuple[Tensor, Tensor, Function]:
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
        if not is_loss:
            options["entropy"] = True
        function = partial(getattr(fusedops, self.operator), **options)
        ours = (lambda *args: function(*args)[0]) if "details" in options else function
        return logits.requires_grad_(), index, ours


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


def stats_formula(logits: Tensor, index: Tensor) -> tuple[Tensor, ...]:
    lse = logits.float().logsumexp(-1)
    logprobs = logits.float() - lse[:, None]
    return logprobs.gather(1, index[:, None])[:, 0], lse, -(logprobs.exp() * logprobs).sum(-1)


def peers_of(case: Case) -> dict[str, Function]:
    formula = functional.cross_entropy if case.operator == "cross_entropy" else stats_formula
    peers = {"PyTorch": formula, "compile": compiled(formula)}
    if case.operator == "cross_entropy" and is_installed("liger_kernel"):
        from liger_kernel.transformers.functional import liger_cross_entropy

        peers["Liger"] = liger_cross_entropy
    return peers


def both_passes(
    function: Function, logits: Tensor, index: Tensor
) -> Callable[[], Sequence[Tensor]]:
    results = function(logits, index)
    upstream = (
        torch.ones_like(results)
        if isinstance(results, Tensor)
        else list(map(torch.randn_like, results))
    )
    return lambda: torch.autograd.grad(function(logits, index), logits, upstream)


def measure(race: Callable[..., Row], case: Case, with_peers: bool) -> None:
    logits, index, ours = case.prepared()
    calls = {"fusedops": both_passes(ours, logits, index)}
    for name, peer in (peers_of(case) if with_peers else {}).items():
        # Liger-Kernel writes its gradient over the logits.
        own = logits.detach().clone().requires_grad_() if name == "Liger" else logits
        torch.testing.assert_close(
            peer(own, index), ours(logits, index), rtol=0.02, atol=0, check_dtype=False
        )
        calls[name] = both_passes(peer, own, index)
    row = race(str(case), {name: partial(device_time, call, 5) for name, call in calls.items()})
    beside = index.nbytes + math.prod(case.options.get("mask", [0]))
    row.aim_at_floor(3 * logits.numel() * logits.itemsize + 2 * beside, copy_bandwidth(), 1.10)
    row.aim("fastest peer", min(row.peers.values(), default=None), 1.03)
    row.memory = {name: extra_gibibytes(call) for name, call in calls.items()}
    # The allocator rounds a large block up to 2 MiB.
    row.aim_at_memory((4 * FLOATS_A_TOKEN * index.numel() + (2 << 20)) / 2**30)


@pytest.mark.parametrize("case", HEADLINE, ids=str)
def test_headline(race: Callable[..., Row], case: Case, pytestconfig: pytest.Config) -> None:
    measure(race, case, with_peers=not pytestconfig.getoption("--no-peers"))


@pytest.mark.parametrize("case", NEIGHBOURS, ids=str)
def test_neighbour(race: Callable[..., Row], case: Case) -> None:
    measure(race, case, with_peers=False)


@pytest.mark.parametrize("picks", [10, 100, 10_000])
def test_many_indices(race: Callable[..., Row], picks: int) -> None:
    case = stats((2048, 128256), BF16, {"picks": (picks,)})
    logits, index, _ = case.prepared()
    functions: dict[str, Function] = {
        "fusedops": lambda x, i: fusedops.token_logprobs(x, i).logprobs,
        "PyTorch": lambda x, i: x.log_softmax(1, FP32).gather(1, i),
    }
    calls = {name: both_passes(each, logits, index) for name, each in functions.items()}
    torch.testing.assert_close(*[call()[0] for call in calls.values()], rtol=0.02, atol=1e-3)
    row = race(str(case), {name: partial(device_time, call, 5) for name, call in calls.items()})
    row.aim("fastest peer", row.peers["PyTorch"], 1.03)
    row.memory = {name: extra_gibibytes(call) for name, call in calls.items()}
