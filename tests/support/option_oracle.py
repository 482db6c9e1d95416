"""The per-token options and results of the operators on logits and on a head, in float64."""

import math

import torch
from oracle import assert_within, exact
from token_oracle import finite, scores_of

import fusedops

DETAILS = ("argmax", "mean_logit", "log_sum_sq_probs")
LOSS_DETAILS = (*DETAILS, "entropy")
_NOT_IN_THE_FORMULA = ("max_workspace_bytes", "skip_ignored", "dtype", "options")


def _details(scores, counted, names):
    scores = scores.detach()
    probabilities = scores.softmax(-1)
    found = {
        "argmax": scores.argmax(-1),
        "mean_logit": scores.mean(-1),
        "log_sum_sq_probs": probabilities.square().sum(-1).log(),
        "entropy": torch.special.entr(probabilities).sum(-1),
    }
    return {name: torch.where(counted, found[name], 0) for name in names}


def _loss(logits, target, *, weight=None, ignore_index=-100, reduction="mean", **options):
    counted, mask = target != ignore_index, options.get("mask", torch.tensor(True))
    mask = mask.expand(logits.shape) | ~counted[..., None]
    scale = options.get("scale")
    scale = scale.reshape(()) if torch.is_tensor(scale) else scale
    scores = scores_of(logits.where(counted[..., None] & mask, 0), scale, options.get("softcap"))
    scores = scores.where(mask, -math.inf)
    weight = torch.ones(logits.shape[-1]).double() if weight is None else weight
    target, smoothing = target.where(counted, 0), options.get("label_smoothing", 0)
    costs = -scores.log_softmax(-1) * weight
    losses = (1 - smoothing) * costs.gather(-1, target[..., None])[..., 0]
    if smoothing:
        losses = losses + smoothing * costs.where(mask, 0).sum(-1) / mask.sum(-1)
    losses = losses + options.get("z_loss", 0) * scores.logsumexp(-1) ** 2
    losses = losses * options.get("token_weight", torch.tensor(1)).where(counted, 0)
    if reduction != "none":
        losses = losses.sum() / (weight[target[counted]].sum() if reduction == "mean" else 1)
    return [losses], _details(scores, counted, options.get("details", ()))


def _logprobs(logits, index, *, scale=None, softcap=None, entropy=False, **options):
    picks = index if index.ndim == logits.ndim else index[..., None]
    is_named = picks != options.get("ignore_index", math.inf)
    counted = is_named[..., :1].all(-1)
    is_named &= counted[..., None]
    scores = scores_of(logits.where(counted[..., None], 0), scale, softcap)
    logprobs = scores.log_softmax(-1)
    picked = logprobs.gather(-1, picks.where(is_named, 0)).where(is_named, 0).view(index.shape)
    results = [picked, scores.logsumexp(-1).where(counted, 0)]
    if entropy:
        results.append(-(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1).where(counted, 0))
    return results, _details(scores, counted, options.get("details", ()))


def _of_head(formula, ignored_by_default):
    def of_head(input, linear_weight, index, linear_bias=None, **options):
        first = index[..., :1] if index.ndim == input.ndim else index[..., None]
        input = input.where(first != options.get("ignore_index", ignored_by_default), 0)
        return formula(
            torch.nn.functional.linear(input, linear_weight, linear_bias), index, **options
        )

    return of_head


def _of_classes_on_dim_1(logits, target, **options):
    dim = min(1, logits.ndim - 1)
    if "mask" in options:
        options["mask"] = options["mask"].expand(logits.shape).movedim(dim, -1)
    return _loss(logits.movedim(dim, -1), target, **options)


FORMULAS = {
    "cross_entropy": _of_classes_on_dim_1,
    "token_logprobs": _logprobs,
    "linear_cross_entropy": _of_head(_loss, -100),
    "linear_token_logprobs": _of_head(_logprobs, math.inf),
}


def _in_fp64(value):
    if not torch.is_tensor(value):
        return value
    if not value.is_floating_point():
        return value.cpu() if value.dtype == torch.bool else value.cpu().long()
    return exact(value).requires_grad_(value.requires_grad)


def _assert_near(actual, expected, tolerance, name):
    """Within a rounding, and a part of the largest value that its row holds."""
    size = finite(expected)
    if size.numel() > 0 and size.ndim > 0:
        size = size.amax(-1, keepdim=True).expand(size.shape)
    assert_within(actual, expected.detach(), tolerance * size, name)


def check_options(name, *args, function=None, gradient_tolerance=None, **options):
    """Runs the function of that name forward and backward, or `function` in its place.

    Returns its results, its details and its operands' gradients.
    """
    made = (function or getattr(fusedops, name))(*args, **options)
    made, details = made if options.get("details") else (made, {})
    results = [made] if "cross_entropy" in name else [each for each in made if each is not None]
    options = {key: value for key, value in options.items() if key not in _NOT_IN_THE_FORMULA}
    exact_args = list(map(_in_fp64, args))
    exact_options = {key: _in_fp64(value) for key, value in options.items()}
    expected, expected_details = FORMULAS[name](*exact_args, **exact_options)

    wide = args[0].dtype == torch.float64
    tolerance = 1e-13 if wide else 1e-5
    for result, wanted in zip(results, expected, strict=True):
        _assert_near(result, wanted, tolerance, "result")
    assert list(details) == list(expected_details)
    for key, detail in details.items():
        assert not detail.requires_grad and detail.device == args[0].device
        if key == "argmax":
            assert detail.dtype == torch.int64 and torch.equal(detail.cpu(), expected_details[key])
        else:
            assert detail.dtype == (torch.float64 if wide else torch.float32)
            wanted = expected_details[key]
            assert_within(detail, wanted, tolerance * (finite(wanted) + (wanted != 0)), key)

    keys = [*range(len(args)), *options]
    pairs = zip(
        keys, [*args, *options.values()], [*exact_args, *exact_options.values()], strict=True
    )
    trained = [each for each in pairs if torch.is_tensor(each[1]) and each[1].requires_grad]
    if not trained:
        return results, details, {}
    keys, ours, theirs = zip(*trained, strict=True)
    upstream = list(map(torch.randn_like, results))
    gradients = torch.autograd.grad(results, ours, upstream)
    wanted = torch.autograd.grad(expected, theirs, list(map(exact, upstream)))
    for key, operand, gradient, each in zip(keys, ours, gradients, wanted, strict=True):
        assert gradient.dtype == operand.dtype
        _assert_near(gradient, each, gradient_tolerance or 4 * tolerance, f"gradient of {key}")
    return results, details, dict(zip(keys, gradients, strict=True))
