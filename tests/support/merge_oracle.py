"""merge_attention in float64, with bounds like those in oracle.py."""

import math

import torch
from oracle import UNDERFLOW, assert_within, exact

import fusedops


def stacked(parts, dim):
    return (
        exact(parts).movedim(dim, 0)
        if torch.is_tensor(parts)
        else torch.stack(list(map(exact, parts)))
    )


def as_list(parts):
    return [parts] if torch.is_tensor(parts) else list(parts)


def check_merge(outputs, lses, *, upstream_like=torch.randn_like, **options):
    """Runs forward, and backward if a part requires grad. Returns the results."""
    dim, log_base = options.get("dim", 0), math.log(options.get("base", math.e))
    values, scores = stacked(outputs, dim), stacked(lses, dim)
    empty = scores.isinf()
    values = torch.where(empty[..., None], 0, values)
    scores = torch.where(empty, -math.inf, scores)
    top = scores.amax(0).nan_to_num(0, 0, 0) if len(scores) else scores.sum(0)
    exponents = (scores - top) * log_base
    total = exponents.exp().sum(0)
    weights = torch.where(empty, 0, exponents.exp() / total)

    output, lse = results = fusedops.merge_attention(outputs, lses, **options)
    operands = as_list(outputs) + as_list(lses)
    wide = any(each.dtype == torch.float64 for each in [*operands, *results])
    eps = torch.finfo(torch.float64 if wide else torch.float32).eps
    roundings = 4 + math.sqrt(len(scores)) + 2 * exponents.abs().nan_to_num(0, 0, 0)
    error = weights * eps * roundings + UNDERFLOW
    assert_within(
        output, (weights[..., None] * values).sum(0), (error[..., None] * values.abs()).sum(0)
    )
    assert_within(lse, top + total.log() / log_base, 2 * error.sum(0) / log_base, "lse")
    if not output.requires_grad:
        return results

    upstream = [upstream_like(each) for each in results]
    pull, lse_pull = map(exact, upstream)
    dots, dot_sizes = (values * pull).sum(-1), (values * pull).abs().sum(-1)
    centred = (dots - (weights * dots).sum(0)) * log_base + lse_pull
    spread = (dot_sizes + (weights * dot_sizes).sum(0)) * log_base + lse_pull.abs()
    for parts, expected, slack in [
        (outputs, weights[..., None] * pull, error[..., None] * pull.abs()),
        (lses, weights * centred, 2 * error * spread),
    ]:
        for i, part in enumerate(as_list(parts)):
            if part.requires_grad:
                (gradient,) = torch.autograd.grad(results, part, upstream, retain_graph=True)
                own = [x.movedim(0, dim) if part is parts else x[i] for x in (expected, slack)]
                assert gradient.dtype == part.dtype
                assert_within(gradient, *own, "gradient")
    return results
