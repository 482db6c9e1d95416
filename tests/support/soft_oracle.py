"""The losses against soft targets in float64, and how far from that a result may be."""

import math

import torch
from oracle import assert_within, exact

import fusedops

BETAS = [0.0, 0.3, 1.0]


def scores_of(logits, scale=None, softcap=None):
    absent = logits == -math.inf
    scores = torch.where(absent, 0, logits) * (1 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    return torch.where(absent, -math.inf, scores)


def relative_entropy(logs, other_logs):
    return (logs.exp() * torch.where(logs.exp() == 0, 0, logs - other_logs)).sum(-1)


def reduced(losses, reduction, count=None):
    if reduction == "none":
        return losses
    return losses.sum() / (
        (losses.numel() if count is None else count) if reduction == "mean" else 1
    )


def below_largest(logits):
    """A leader's gradient is then what the others leave, and not float64's rounding of 1 - s."""
    return logits - logits.amax(-1, keepdim=True) if logits.numel() else logits


def divergence(logits, teacher, beta=0.0, temperature=1.0, mask=None, reduction="mean"):
    if mask is not None:
        logits, teacher = [torch.where(mask[..., None], each, 0) for each in (logits, teacher)]
    s, t = [(below_largest(each) / temperature).log_softmax(-1) for each in (logits, teacher)]
    if beta in (0, 1):
        losses = relative_entropy(s, t) if beta else relative_entropy(t, s)
    else:
        s, t = s.clamp(min=-5000), t.clamp(min=-5000)
        mixture = torch.stack([s + math.log1p(-beta), t + math.log(beta)]).logsumexp(0)
        losses = beta * relative_entropy(t, mixture) + (1 - beta) * relative_entropy(s, mixture)
    losses = losses if mask is None else torch.where(mask, losses, 0)
    return reduced(losses, reduction, None if mask is None else mask.sum())


def cross_entropy(
    logits,
    target,
    weight=None,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    token_weight=None,
    mask=None,
    dim=1,
    **transform,
):
    dim = min(dim, logits.ndim - 1)
    kept = torch.ones_like(logits, dtype=torch.bool) if mask is None else mask.expand(logits.shape)
    scores = scores_of(torch.where(kept, logits, -math.inf), **transform).movedim(dim, -1)
    kept, target = kept.movedim(dim, -1).double(), target.movedim(dim, -1)
    target = target * (1 - label_smoothing) + label_smoothing * kept / kept.sum(-1, keepdim=True)
    target = target if weight is None else target * weight
    logs = scores.log_softmax(-1)
    losses = -(target * torch.where((target == 0) & logs.isinf(), 0, logs)).sum(-1)
    losses = losses + z_loss * scores.logsumexp(-1) ** 2 if z_loss else losses
    return reduced(losses if token_weight is None else losses * token_weight, reduction)


def in_float64(value):
    if not torch.is_tensor(value):
        return value
    return (
        exact(value).requires_grad_(value.requires_grad)
        if value.is_floating_point()
        else value.cpu()
    )


def leaves_of(arguments):
    return {key: each for key, each in arguments.items() if getattr(each, "requires_grad", False)}


def check(function, formula, arguments, dim, roundings=32, cancelling=0, **ours):
    """A loss is held to its own size, and a token's gradient to its largest entry. Returns both."""
    result = function(*list(arguments.values())[:2], **dict(list(arguments.items())[2:]), **ours)
    wide = {key: in_float64(each) for key, each in arguments.items()}
    expected = formula(*list(wide.values())[:2], **dict(list(wide.items())[2:]))
    dtypes = [result.dtype, *[each.dtype for each in list(arguments.values())[:2]]]
    # The formula has roundings of its own.
    eps = roundings * (1e-14 if torch.float64 in dtypes else torch.finfo(torch.float32).eps)
    size = expected.detach().abs()
    if "token_weight" in wide:
        size = formula(
            *list(wide.values())[:2],
            **dict(list(wide.items())[2:]) | {"token_weight": wide["token_weight"].abs()},
        ).detach()
    assert_within(result, expected.detach(), eps * size + 1e-15)
    leaves = leaves_of(arguments)
    if not leaves:
        return result, {}
    upstream = torch.randn_like(result)
    found = torch.autograd.grad(result, list(leaves.values()), upstream)
    wanted = torch.autograd.grad(expected, list(leaves_of(wide).values()), exact(upstream))
    for (key, leaf), actual, gradient in zip(leaves.items(), found, wanted, strict=True):
        assert actual.dtype == leaf.dtype
        is_by_token = key in ("logits", "target") and gradient.numel() > 0
        size = gradient.abs().amax(dim, keepdim=True) if is_by_token else 8 * gradient.norm()
        assert_within(actual, gradient, eps * (size + cancelling) + 1e-15, key)
    return result, dict(zip(leaves, found, strict=True))


def cancelling_terms(logits, teacher, beta=0.0, temperature=1.0, mask=None, **_):
    """Far from the teacher a mixture's loss is flat, and its gradient a difference of these."""
    if beta in (0, 1) or logits.shape[-1] < 2 or mask is not None:
        return 0
    logits, teacher = exact(logits), exact(teacher)
    losses = divergence(logits, teacher, beta, temperature, reduction="none")
    second = (logits / temperature).softmax(-1).topk(2).values[..., 1]
    return (second * losses / temperature / 16)[..., None]


def check_divergence(logits, teacher, roundings=32, dtype=None, **options):
    arguments = {"logits": logits, "teacher": teacher, **options}
    cancelling = cancelling_terms(logits, teacher, **options)
    return check(fusedops.divergence, divergence, arguments, -1, roundings, cancelling, dtype=dtype)


def check_cross_entropy(logits, target, roundings=32, dtype=None, **options):
    arguments, dim = {"logits": logits, "target": target, **options}, min(1, logits.ndim - 1)
    return check(fusedops.cross_entropy, cross_entropy, arguments, dim, roundings, dtype=dtype)


def probabilities(shape, dtype=torch.float32, device="cpu", grad=False):
    values = (2 * torch.randn(shape, dtype=torch.float64)).softmax(min(1, len(shape) - 1))
    return values.to(device, dtype).requires_grad_(grad)


def linear_divergence(input, weight, teacher_input, teacher_weight, details=(), **options):
    def logits(states, rows, bias, prefix):
        if options.get("mask") is not None:
            states = torch.where(options["mask"][..., None], states, 0)
        made = torch.nn.functional.linear(states, rows, options.pop(bias, None))
        return scores_of(
            made, options.pop(f"{prefix}scale", None), options.pop(f"{prefix}softcap", None)
        )

    student = logits(input, weight, "linear_bias", "")
    teacher = logits(teacher_input, teacher_weight, "teacher_bias", "teacher_")
    seen = details_of(student / options.get("temperature", 1), details, options.get("mask"))
    return divergence(student, teacher, **options), seen


def linear_cross_entropy(input, weight, target, linear_bias=None, details=(), **options):
    logits = torch.nn.functional.linear(input, weight, linear_bias)
    scores = scores_of(logits, options.get("scale"), options.get("softcap"))
    if "class_weight" in options:
        options["weight"] = options.pop("class_weight")
    return cross_entropy(logits, target, dim=logits.ndim - 1, **options), details_of(
        scores, details
    )


def details_of(scores, names, mask=None):
    logs = scores.detach().log_softmax(-1)
    every = {
        "argmax": logs.argmax(-1),
        "mean_logit": scores.detach().mean(-1),
        "log_sum_sq_probs": (2 * logs).logsumexp(-1),
        "entropy": -(logs.exp() * logs.nan_to_num(neginf=0)).sum(-1),
    }
    return {name: every[name] if mask is None else every[name] * mask for name in names}


def check_linear(name, operands, of_loss, of_gradients, ours=None, **options):
    """Both bounds are relative, and in norm. Returns the loss and the gradients."""
    arguments = dict(enumerate(operands)) | options
    wide = {key: in_float64(each) for key, each in arguments.items()}
    named = {"class_weight" if key == "weight" else key: wide[key] for key in options}
    expected, described = globals()[name](*[wide[at] for at in range(len(operands))], **named)
    result = getattr(fusedops, name)(*operands, **options, **(ours or {}))
    result, seen = result if described else (result, {})
    assert result.shape == expected.shape
    assert (exact(result) - expected).norm() <= of_loss * expected.norm()
    for key, values in described.items():
        torch.testing.assert_close(exact(seen[key]), values.double(), rtol=of_loss, atol=of_loss)
        assert not seen[key].requires_grad
    leaves = leaves_of(arguments)
    if not leaves:
        return result, {}
    upstream = torch.randn_like(result)
    found = torch.autograd.grad(result, list(leaves.values()), upstream, retain_graph=True)
    wanted = torch.autograd.grad(expected, list(leaves_of(wide).values()), exact(upstream))
    for (key, leaf), actual, gradient in zip(leaves.items(), found, wanted, strict=True):
        assert actual.dtype == leaf.dtype and actual.shape == leaf.shape
        assert (exact(actual) - gradient).norm() <= of_gradients * gradient.norm(), key
    return result, dict(zip(leaves, found, strict=True))


def model(tokens, hidden, classes, dtype=torch.float32, device="cpu", grad=True):
    """Hidden states, a weight and a bias, whose logits are a few units apart."""
    shape = (tokens,) if isinstance(tokens, int) else tokens
    made = [
        torch.randn(*shape, hidden),
        2 * torch.randn(classes, hidden) / max(hidden, 1) ** 0.5,
        torch.randn(classes),
    ]
    return [each.to(device, dtype).requires_grad_(grad) for each in made]
