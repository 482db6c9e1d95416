"""The operators on logits in float64, and how far from that a result may be: see oracle.py."""

import math

import torch
from oracle import assert_within, exact

import fusedops


def scores_of(logits, scale=None, softcap=None):
    if scale is None and softcap is None:
        return logits
    absent = logits == -math.inf
    scores = logits.masked_fill(absent, 0)
    if scale is not None:
        scores = scores * (scale[..., None] if torch.is_tensor(scale) else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    return scores.masked_fill(absent, -math.inf)


def loss_of(logits, target, weight=None, ignore_index=-100, reduction="mean", **options):
    """PyTorch's own loss, with the classes last."""
    counted = target != ignore_index
    logits = logits.masked_fill(~counted[..., None], 0)
    scores = scores_of(logits, options.get("scale"), options.get("softcap"))
    losses = torch.nn.functional.cross_entropy(
        scores.reshape(target.numel(), scores.shape[-1]),
        target.long().flatten(),
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=options.get("label_smoothing", 0),
    ).view(target.shape)
    if options.get("z_loss"):
        losses = losses + options["z_loss"] * scores.logsumexp(-1) ** 2 * counted
    if reduction == "none":
        return losses
    return losses.sum() / (divisor_of(target, weight, ignore_index) if reduction == "mean" else 1)


def divisor_of(target, weight, ignore_index):
    counted = target[target != ignore_index].long()
    return len(counted) if weight is None else weight[counted].sum()


def stats_of(logits, index, scale=None, softcap=None, entropy=False):
    scores = scores_of(logits, scale, softcap)
    logprobs = scores.log_softmax(-1)
    picks = index.long() if index.ndim == logits.ndim else index.long()[..., None]
    results = [logprobs.gather(-1, picks).view(index.shape), scores.logsumexp(-1)]
    if entropy:
        results.append(-(logprobs.exp() * logprobs.masked_fill(logprobs.isinf(), 0)).sum(-1))
    return results


def on_cpu(options):
    def moved(value):
        if not torch.is_tensor(value):
            return value
        return exact(value).requires_grad_(value.requires_grad)

    return {key: moved(value) for key, value in options.items()}


def finite(values):
    return values.detach().abs().nan_to_num(0, 0, 0)


class Rounding:
    """What fp32 (or fp64) arithmetic may do to each token's probabilities."""

    def __init__(self, logits, options, wide):
        scale, softcap = options.get("scale"), options.get("softcap")
        scores = scores_of(logits, scale, softcap).detach()
        self.logprobs = finite(scores.log_softmax(-1))
        self.probabilities = finite(scores.softmax(-1))
        self.lse = finite(scores.logsumexp(-1))
        count = 8 + self.logprobs.amax(-1).clamp(max=100)
        if scale is not None or softcap is not None:
            count = count + 4 * finite(scores).amax(-1)
        self.relative = count * torch.finfo(torch.float64 if wide else torch.float32).eps
        self.relative = self.relative * (4 if wide else 1)  # the oracle's own error counts too
        # The oracle adds each small term to the largest, one at a time.
        self.floor = (8 + logits.shape[-1] ** 0.5) * torch.finfo(torch.float64).eps
        self.scale = finite(torch.as_tensor(1 if scale is None else scale))[..., None]

    def of_logprobs(self, picks, upstream):
        """The size of the terms in the gradient of the log-probabilities of `picks`, (..., K)."""
        size = self.probabilities * upstream.sum(-1, keepdim=True)
        size = size.scatter_add(-1, picks, upstream)
        # The first pick's own terms cancel, and must do so exactly.
        first = upstream[..., :1] * self.probabilities.gather(-1, picks[..., :1])
        return size.scatter_add(-1, picks[..., :1], -2 * first).clamp(min=0)

    def of_gradient(self, size, upstream):
        return (size * self.relative[..., None] + self.floor * upstream[..., None]) * self.scale


def check_loss(input, target, *, upstream_like=torch.randn_like, **options):
    """Runs cross_entropy forward, and backward if the input requires grad. Returns the loss."""
    original = input.detach().clone()
    loss = fusedops.cross_entropy(input, target, **options)
    assert loss.dtype == options.pop("dtype", input.dtype) and loss.device == input.device

    options, target = on_cpu(options), target.cpu().long()
    dim = min(1, input.ndim - 1)
    logits = exact(input).movedim(dim, -1).requires_grad_()
    expected = loss_of(logits, target, **options)
    ignored, weight = options.get("ignore_index", -100), options.get("weight")
    counted, reduction = target != ignored, options.get("reduction", "mean")
    wide = torch.float64 in (input.dtype, loss.dtype)
    rounding = Rounding(logits.masked_fill(~counted[..., None], 0), options, wide)
    each = loss_of(logits, target, **{**options, "reduction": "none"}).detach()
    z_slope = 2 * options.get("z_loss", 0) * (rounding.lse + 1)
    slack = (rounding.relative * (finite(each) + z_slope) + rounding.floor) * counted
    divisor = divisor_of(target, weight, ignored) if reduction == "mean" else 1
    assert_within(loss, expected.detach(), slack if reduction == "none" else slack.sum() / divisor)

    if input.requires_grad:
        upstream = upstream_like(loss)
        (gradient,) = torch.autograd.grad(loss, input, upstream)
        (wanted,) = torch.autograd.grad(expected, logits, exact(upstream))
        picks = torch.where(counted, target, 0)[..., None]
        weights = torch.ones(logits.shape[-1]).double() if weight is None else weight
        smoothed = options.get("label_smoothing", 0) * weights / len(weights)
        size = rounding.of_logprobs(picks, weights[picks]) + smoothed
        size = size + rounding.probabilities * (smoothed.sum() + z_slope[..., None])
        amount = finite(exact(upstream) / divisor) * counted
        slack = rounding.of_gradient(size * amount[..., None], amount)
        assert gradient.dtype == input.dtype
        assert_within(gradient.movedim(dim, -1), wanted, slack, "gradient")
    torch.testing.assert_close(input, original, rtol=0, atol=0, equal_nan=True)
    return loss


def check_stats(input, index, *, used=(0, 1, 2), upstream_like=torch.randn_like, **options):
    """The same for token_logprobs. `used` numbers the results that get an upstream gradient."""
    original = input.detach().clone()
    stats = fusedops.token_logprobs(input, index, **options)
    assert (stats.entropy is None) != options.get("entropy", False)
    results = [each for each in stats if each is not None]
    wide = input.dtype == torch.float64
    assert all(each.dtype == (torch.float64 if wide else torch.float32) for each in results)

    exact_options, logits = on_cpu(options), exact(input).requires_grad_(input.requires_grad)
    index = index.cpu().long()
    expected = stats_of(logits, index, **exact_options)
    rounding = Rounding(logits, exact_options, wide)
    picks = index if index.ndim == logits.ndim else index[..., None]
    is_later = torch.arange(picks.shape[-1]) > 0
    size = finite(expected[0]).view(picks.shape) + is_later
    slacks = [(rounding.relative[..., None] * size + rounding.floor).view(index.shape)]
    slacks += [rounding.relative * (1 + finite(each)) for each in expected[1:]]
    for name, result, wanted, slack in zip(stats._fields, results, expected, slacks, strict=False):
        assert_within(result, wanted.detach(), slack, name)

    operands = {
        "logits": (input, logits),
        "scale": (options.get("scale"), exact_options.get("scale")),
    }
    operands = {k: v for k, v in operands.items() if torch.is_tensor(v[0]) and v[0].requires_grad}
    if operands:
        upstream = {i: upstream_like(results[i]) for i in used if i < len(results)}
        ours, theirs = zip(*operands.values(), strict=True)
        gradients = torch.autograd.grad(
            [results[i] for i in upstream], ours, list(upstream.values())
        )
        wanted = torch.autograd.grad(
            [expected[i] for i in upstream], theirs, list(map(exact, upstream.values()))
        )
        sizes = [
            finite(exact(upstream[i])) if i in upstream else torch.zeros(each.shape).double()
            for i, each in enumerate([picks, rounding.lse, rounding.lse])
        ]
        of_picks = sizes[0].view(picks.shape)
        spread = 1 + rounding.logprobs + math.log(logits.shape[-1])
        size = rounding.of_logprobs(picks, of_picks)
        size = size + rounding.probabilities * (sizes[1][..., None] + sizes[2][..., None] * spread)
        slack = rounding.of_gradient(size, of_picks.sum(-1) + sizes[2])
        for name, gradient, exactly in zip(operands, gradients, wanted, strict=True):
            if name == "scale":
                terms = size.scatter_add(-1, picks, of_picks) * finite(logits)
                slack = (terms.sum(-1) * rounding.relative).sum_to_size(gradient.shape)
            assert_within(gradient, exactly, slack, name)
    torch.testing.assert_close(input, original, rtol=0, atol=0, equal_nan=True)
    return stats


def targets(shape, classes, device="cpu", ignored=0.0, dtype=torch.int64):
    target = torch.randint(classes, shape, dtype=dtype)
    return target.masked_fill(torch.rand(shape) < ignored, -100).to(device)


def confident(logits, target, margin=12):
    """The same logits, with each target's raised above the others. Classes are last."""
    raised = logits.detach().amax(-1, keepdim=True) + margin
    picks = target.clamp(min=0).long()[..., None]
    return logits.detach().scatter(-1, picks, raised).requires_grad_(logits.requires_grad)
