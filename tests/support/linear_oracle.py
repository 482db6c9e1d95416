"""The linear forms against float64. Their logits are rounded to the products' dtype, as PyTorch's
are, so the bound is PyTorch's own error on the same input."""

import math

import torch
from token_oracle import loss_of, stats_of

import fusedops

ONLY_OURS = ("max_workspace_bytes", "skip_ignored", "check_targets", "dtype")


def head(tokens, hidden, classes, dtype=torch.float32, device="cpu", bias=True):
    """Hidden states, a weight and a bias, for logits of about unit size."""
    values = [torch.randn(*tokens, hidden), torch.randn(classes, hidden) / max(hidden, 1) ** 0.5]
    values = [each.to(device, dtype).requires_grad_() for each in [*values, torch.randn(classes)]]
    return [*values[:2], values[2] if bias else None]


def room_for(tokens, weight):
    """A workspace that holds at least one token, and not many more than `tokens`."""
    classes, hidden = weight.shape
    padded_row = math.ceil(classes * weight.itemsize / 128) * 128
    return tokens * (padded_row + hidden * weight.itemsize) + 24 * hidden + 256


def distance(actual, expected):
    return (actual.detach().cpu().double() - expected.detach().cpu().double()).norm().item()


def _reference(formula, operands, index, options, dtype, upstream):
    """With the products in `dtype`, and the rest in fp32 at least."""
    working = torch.promote_types(dtype, torch.float32)
    leaves = [
        None if each is None else each.detach().requires_grad_(each.requires_grad)
        for each in operands
    ]
    if dtype == torch.float64:
        leaves = [
            None if each is None else each.detach().double().requires_grad_(each.requires_grad)
            for each in leaves
        ]
    logits = torch.nn.functional.linear(
        *[None if each is None else each.to(dtype) for each in leaves[:3]]
    )
    options = {
        k: v.to(working) if torch.is_tensor(v) else v
        for k, v in options.items()
        if k not in ONLY_OURS
    }
    if leaves[3] is not None:
        options["scale"] = leaves[3].to(working)
    results = formula(logits.to(working), index, **options)
    results = results if isinstance(results, list) else [results]
    return [*results, *_gradients(results, leaves, [each.to(working) for each in upstream])]


def _gradients(results, operands, upstream):
    wanted = [each for each in operands if each is not None and each.requires_grad]
    return torch.autograd.grad(results, wanted, upstream) if wanted else ()


def _check(results, formula, operands, index, options, upstream_like, product_dtype):
    scale = options.get("scale")
    operands = [*operands, scale if torch.is_tensor(scale) else None]
    upstream = list(map(upstream_like, results))
    ours = [*results, *_gradients(results, operands, upstream)]
    dtype = product_dtype or operands[0].dtype
    with torch.autocast(index.device.type, enabled=False):
        exact, theirs = (
            _reference(formula, operands, index, options, each, upstream)
            for each in (torch.float64, dtype)
        )
    names = ["result"] * len(results)
    for name, operand in zip(["input", "weight", "bias", "scale"], operands, strict=True):
        if operand is not None and operand.requires_grad:
            assert ours[len(names)].dtype == operand.dtype
            names.append(name)
    for name, got, rough, wanted in zip(names, ours, theirs, exact, strict=True):
        assert got.shape == wanted.shape, name
        eps = max(torch.finfo(got.dtype).eps, torch.finfo(dtype).eps)
        # A few roundings, for where PyTorch has been lucky, as it may be on a few values.
        roundings = (
            16 if dtype == torch.float64 else 4 if eps < 1e-4 else 1 if got.numel() < 256 else 0
        )
        least = roundings * eps * wanted.norm().item()
        allowed = max((2.5 if name == "weight" else 2) * distance(rough, wanted), least)
        assert distance(got, wanted) <= allowed, name
    return ours


def check_linear_loss(
    input,
    linear_weight,
    bias,
    target,
    *,
    upstream_like=torch.randn_like,
    product_dtype=None,
    **options,
):
    """Returns the loss and the gradients."""
    loss = fusedops.linear_cross_entropy(input, linear_weight, target, linear_bias=bias, **options)
    operands = input, linear_weight, bias
    return _check([loss], loss_of, operands, target, options, upstream_like, product_dtype)


def check_linear_stats(input, linear_weight, bias, index, *, product_dtype=None, **options):
    stats = fusedops.linear_token_logprobs(input, linear_weight, index, linear_bias=bias, **options)
    results, operands = [each for each in stats if each is not None], (input, linear_weight, bias)
    return _check(results, stats_of, operands, index, options, torch.randn_like, product_dtype)
