"""special.logsumexp with weights, against float64."""

import math

import torch
from oracle import assert_within, exact

from fusedops import special


def check_weighted(a, b, axis):
    """Forward, and backward for the operands that require grad."""
    logs, signs = special.logsumexp(a, axis, b, keepdims=True, return_sign=True)
    eps = torch.finfo(torch.promote_types(logs.dtype, torch.float32)).eps
    entries, weights = torch.broadcast_tensors(exact(a), exact(b))
    entries = entries.masked_fill(entries.isnan() & (weights == 0), 0)
    top = entries.masked_fill(weights == 0, -math.inf).amax(axis, keepdim=True).nan_to_num(neginf=0)
    exponentials = (entries - top).exp()
    total = (weights * exponentials).sum(axis, keepdim=True)
    roundings = 8 + (entries - top).abs()
    # Cancellation magnifies each term's roundings.
    relative = eps * ((weights * exponentials).abs() * roundings).sum(axis, True) / total.abs()
    assert_within(logs, top + total.abs().log(), 2 * relative + 2 * eps * total.abs().log().abs())
    assert signs.dtype == logs.dtype and not signs.requires_grad
    assert ((exact(signs) == total.sign()) | (relative > 0.5)).all()
    plain = special.logsumexp(a, axis, b, keepdims=True)
    torch.testing.assert_close(
        plain, logs.where(signs >= 0, math.nan), rtol=0, atol=0, equal_nan=True
    )

    upstream = torch.randn_like(logs)
    to_weights = torch.where(total == 0, 0, exact(upstream) * exponentials / total)
    for name, operand, terms in [("a", a, to_weights * weights), ("b", b, to_weights)]:
        if operand.requires_grad:
            (gradient,) = torch.autograd.grad(logs, operand, upstream, retain_graph=True)
            slack = (terms.abs() * 2 * (relative + eps * roundings)).nan_to_num(0)
            shape = operand.shape
            assert_within(gradient, terms.sum_to_size(shape), slack.sum_to_size(shape), name)


def draw_terms(device, shape, weights_shape=None, dtype=torch.float32, trained=True):
    a, b = 3 * torch.randn(shape), torch.randn(shape if weights_shape is None else weights_shape)
    b = b.where(torch.rand_like(b) > 0.1, 0) if b.numel() > 1 else b
    return [each.to(device, dtype).requires_grad_(trained) for each in (a, b)]
