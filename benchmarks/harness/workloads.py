"""What is timed on large inputs: the calls, the bytes that each must move, and its target."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import fusedops

from .checks import Step, step_of
from .peers import Function

Shape = tuple[int, ...]
BF16, FP32 = torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Workload:
    operator: str
    shape: Shape
    dim: int
    dtype: torch.dtype
    backward: bool = False
    scale: float | None = None
    bias: Shape | None = None
    mask: Shape | None = None
    over_floor: float | None = 1.10  # the most that its time may be
    over_peer: float | None = 1.03  # the same, against the fastest peer
    over_pytorch: float | None = None

    def __str__(self) -> str:
        words = [self.operator, "x".join(map(str, self.shape)), f"dim {self.dim}"]
        words += [{BF16: "bf16", FP32: "fp32"}.get(self.dtype, str(self.dtype))]
        words += ["scale"] * (self.scale is not None)
        for name, shape in (("bias", self.bias), ("mask", self.mask)):
            words += [f"{name} {'x'.join(map(str, shape))}"] if shape else []
        return " ".join(words + ["both"] * self.backward)

    def inputs(self) -> list[Tensor]:
        made = [
            torch.randn(self.shape, dtype=self.dtype, device="cuda", requires_grad=self.backward)
        ]
        if self.bias:
            made.append(torch.randn(self.bias, dtype=self.dtype, device="cuda"))
        if self.mask:
            made.append(torch.rand(self.mask, device="cuda") < 0.9)
        return made

    def ours(self) -> Function:
        function, dim, scale = getattr(fusedops, self.operator), self.dim, self.scale
        names = ["bias"] * bool(self.bias) + ["mask"] * bool(self.mask)
        return lambda x, *rest: function(x, dim, scale=scale, **dict(zip(names, rest, strict=True)))

    def pytorch(self) -> Function:
        function, dim, scale = getattr(torch, self.operator), self.dim, self.scale

        def formula(x: Tensor, *rest: Tensor) -> Tensor:
            x = x if scale is None else x * scale
            for other in rest:
                x = torch.where(other, x, -math.inf) if other.dtype == torch.bool else x + other
            return function(x, dim)

        return formula

    def floor_bytes(self, inputs: list[Tensor], result: Tensor) -> int:
        """Each input read once and each output written once, in each pass."""
        forward = sum(each.nbytes for each in inputs) + result.nbytes
        if not self.backward:
            return forward
        saved = inputs[0] if self.operator == "logsumexp" else result
        return forward + saved.nbytes + result.nbytes + inputs[0].nbytes

    def step(self, function: Function, inputs: list[Tensor], upstream: Tensor) -> Step:
        trained = int(self.backward)
        return step_of(function, inputs[:trained], *inputs[trained:], upstream=upstream)


def _both(workload: Workload) -> list[Workload]:
    return [workload, replace(workload, backward=True)]


def _logsumexp(shape: Shape, dim: int, dtype: torch.dtype) -> Workload:
    return Workload("logsumexp", shape, dim, dtype)


def _softmax(shape: Shape, dim: int, dtype: torch.dtype) -> Workload:
    return Workload("softmax", shape, dim, dtype)


LOGSUMEXP = [
    *_both(_logsumexp((4, 8192, 4096), 0, FP32)),
    *_both(_logsumexp((8, 8192, 4096), 0, BF16)),
    *_both(_logsumexp((4096, 128256), -1, BF16)),
    _logsumexp((4096, 50257), -1, FP32),
    _logsumexp((4194304, 64), -1, BF16),
    _logsumexp((33554432, 5), -1, FP32),
    _logsumexp((16384, 8192), 0, FP32),
    _logsumexp((256, 1024, 1024), 1, BF16),
    _logsumexp((32, 21, 512, 512), 1, FP32),
    _logsumexp((33554432, 4), 0, FP32),
    _logsumexp((8, 33554432), -1, BF16),
    _logsumexp((134217728,), 0, FP32),
]
SOFTMAX = [
    _softmax((4194304, 64), -1, BF16),
    *_both(_softmax((131072, 2048), -1, BF16)),
    _softmax((8192, 32768), -1, BF16),
    *_both(_softmax((4096, 128256), -1, BF16)),
    _softmax((4096, 50257), -1, FP32),
    _softmax((1024, 262144), -1, FP32),
    _softmax((8, 8192, 4096), 0, BF16),
    *_both(_softmax((32, 21, 512, 512), 1, FP32)),
    Workload("softmax", (16384, 8192), 0, FP32, over_floor=1.55),  # no cache holds a slice
]
FUSED = [
    *[
        Workload("logsumexp", (128, 1025, 1025), dim, FP32, bias=bias, over_peer=None)
        for dim in (1, 2)
        for bias in [(128, 1, 1025), (128, 1025, 1)]
    ],
    Workload(
        "softmax", (64, 16, 512, 512), -1, BF16, scale=0.125, mask=(64, 1, 1, 512), over_peer=None
    ),
    Workload(
        "logsumexp",
        (4096, 256, 1),
        1,
        FP32,
        bias=(256, 256),
        over_floor=None,
        over_peer=None,
        over_pytorch=0.1,
    ),
]
HEADLINE = [
    *LOGSUMEXP,
    *SOFTMAX,
    *[replace(each, operator="log_softmax") for each in SOFTMAX],
    *FUSED,
]


def odd_neighbour(workload: Workload) -> Workload:
    """Every size moved by one or two to an odd number, so that nothing stays aligned."""
    shape = tuple(size + 1 + size % 2 for size in workload.shape)
    if workload.shape[0] == 8:  # both sides of the longest axis that fits in registers
        shape = (7 if workload.backward else 9, *shape[1:])
    return replace(workload, shape=shape, over_peer=None)


NEIGHBOURS = [odd_neighbour(each) for each in [*LOGSUMEXP, *SOFTMAX]]
