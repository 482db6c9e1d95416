"""Soft targets and distillation, both ways. On logits the floor is five passes over them."""

import math
from typing import Any

import pytest
import torch
from harness.checks import step_of, widened
from harness.heads import MOST_GIBIBYTES, Head, measure, tf32
from harness.peers import peers_of
from harness.report import Race, Row
from harness.timing import batches_of, copy_bandwidth, device_time
from torch import Tensor
from torch.nn import functional

import fusedops

BF16, FP32 = torch.bfloat16, torch.float32
VOCABULARY = (4096, 151936)


def divergence_formula(logits: Tensor, teacher: Tensor, beta: float = 0.0) -> Tensor:
    def between(logs: Tensor, other: Tensor) -> Tensor:
        return functional.kl_div(other, logs, log_target=True, reduction="batchmean")

    s, t = logits.float().log_softmax(1), teacher.float().log_softmax(1)
    if beta in (0, 1):
        return between(s, t) if beta else between(t, s)
    mixture = torch.logaddexp(s + math.log(1 - beta), t + math.log(beta))
    return beta * between(t, mixture) + (1 - beta) * between(s, mixture)


def measure_logits(
    race: Race,
    name: str,
    functions: tuple[Any, Any],
    operands: tuple[Tensor, Tensor],
    peers: list[str],
    most: float | None,
    **options: Any,
) -> Row:
    (ours, formula), (logits, target) = functions, operands
    candidates = {"fusedops": ours, **peers_of(peers, formula)}
    steps = {key: step_of(each, [logits], target, **options) for key, each in candidates.items()}
    reference = step_of(formula, [logits.float()], target.float(), **options)()
    dtypes = dict.fromkeys({BF16: "bf16", FP32: "fp32"}[each.dtype] for each in operands)
    name = f"{name} {'x'.join(map(str, logits.shape))} {' and '.join(dtypes)}"
    row = race(name, steps, reference, batches_of(device_time, 5))
    row.aim_at_floor(3 * logits.nbytes + 2 * target.nbytes, copy_bandwidth(), most)
    row.aim_at_peers(1)
    row.weigh(steps)
    return row


@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [
        (VOCABULARY, (BF16, BF16)),
        ((8192, 50257), (BF16, BF16)),
        ((131072, 1000), (BF16, FP32)),
        ((16, 21, 512, 512), (FP32, FP32)),
    ],
    ids=str,
)
def test_probabilities(race: Race, shape: tuple[int, ...], dtypes: Any, peers: list[str]) -> None:
    logits, target = (
        torch.randn(shape, device="cuda").to(dtypes[0]),
        torch.randn(shape, device="cuda").softmax(1).to(dtypes[1]),
    )
    functions = fusedops.cross_entropy, functional.cross_entropy
    measure_logits(
        race, "cross_entropy with probabilities", functions, (logits, target), peers, 1.05
    )


@pytest.mark.parametrize(
    ("shape", "beta"),
    [(VOCABULARY, 0.0), (VOCABULARY, 1.0), (VOCABULARY, 0.5), ((8192, 50257), 0.0)],
    ids=str,
)
def test_divergence(race: Race, shape: tuple[int, ...], beta: float, peers: list[str]) -> None:
    logits, teacher = torch.randn(2, *shape, dtype=BF16, device="cuda")
    functions, is_kl = (fusedops.divergence, divergence_formula), beta in (0, 1)
    row = measure_logits(
        race,
        f"divergence beta={beta}",
        functions,
        (logits, teacher),
        peers,
        1.10 if is_kl else None,
        beta=beta,
    )
    row.aim("compile", row.peers.get("compile"), None if is_kl else 1 / 1.5)


def heads_formula(
    input: Tensor, weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    return divergence_formula(input @ weight.T, teacher_input @ teacher_weight.T, beta)


def trl_divergence(
    input: Tensor, weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    heads = input, weight, None, teacher_input, teacher_weight, None
    return ChunkedDivergenceFunction.apply(*heads, beta, 1.0, 1.0, None, 1.0, None)[0].mean()


def liger_divergence(*operands: Tensor, beta: float) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearJSD

    return LigerFusedLinearJSD(jsd_beta=beta)(*operands, None)


def liger_chunked_divergence(*operands: Tensor, beta: float) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    labels = operands[0].new_zeros(len(operands[0]), dtype=torch.int64)
    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta)
    return loss(*operands, labels)


HEAD_PEERS = {"TRL": trl_divergence, "Liger": liger_divergence, "Liger+": liger_chunked_divergence}


@pytest.mark.parametrize("case", ["beta=0", "beta=1", "beta=0.5", "half masked"])
def test_linear_divergence(race: Race, case: str, peers: list[str]) -> None:
    """The floor is the four products, of the tokens that count."""
    tokens, classes = VOCABULARY
    student, teacher = Head((tokens, 896, classes)), Head((tokens, 3584, classes))
    beta = float(case.partition("=")[2] or 0)
    frozen, functions = (teacher.input, teacher.weight), {"fusedops": fusedops.linear_divergence}
    functions |= peers_of(peers if case == "beta=0" else [], heads_formula, HEAD_PEERS)
    steps = {
        name: step_of(each, [student.input, student.weight], *frozen, beta=beta)
        for name, each in functions.items()
    }
    wide = widened([student.input, student.weight, *frozen])
    with tf32():
        reference = step_of(heads_formula, wide[:2], *wide[2:], beta=beta)()
    if case == "half masked":  # twice the tokens, of which the second half is left out
        padded = [torch.cat([each.input] * 2) for each in (student, teacher)]
        mask = torch.arange(2 * tokens, device="cuda") < tokens
        steps["fusedops"] = step_of(
            fusedops.linear_divergence,
            [padded[0], student.weight],
            padded[1],
            teacher.weight,
            mask=mask,
        )
        reference[1] = functional.pad(reference[1], (0, 0, 0, tokens))
    del wide
    own, other = student.products(3), teacher.products(1)
    steps["floor"] = lambda: [*other(), *own()]
    name = f"linear_divergence {tokens}x896,3584x{classes} {case}"
    measure(race, name, steps, reference, 1.20).aim_at_memory(MOST_GIBIBYTES)
