"""The slice operators in float64, and how far from that a result may be.

A result may be off by one rounding to its dtype, plus a few roundings of the arithmetic's dtype on
each term that went into it. Bounds are relative and hold element by element.
"""

import math

import torch

import fusedops

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OPERATORS = ["logsumexp", "softmax", "log_softmax"]
UNDERFLOW = torch.finfo(torch.float32).tiny  # a smaller probability may become 0


def exact(tensor):
    return tensor.detach().cpu().double()


def assert_within(actual, expected, slack, what="result"):
    assert actual.shape == expected.shape, what
    info = torch.finfo(actual.dtype)
    got = exact(actual)
    allowed = slack + info.eps * (expected.abs() + info.tiny) + UNDERFLOW
    rounded = expected.to(actual.dtype).double()
    same = (got == rounded) | (got.isnan() & expected.isnan())
    bad = ~(same | (expected.isfinite() & ((got - expected).abs() <= allowed)))
    assert not bad.any(), (
        f"{what}: {int(bad.sum())} of {bad.numel()} wrong, first at {bad.nonzero()[0].tolist()}: "
        f"{got[bad][0].item()!r}, expected {expected[bad][0].item()!r}"
    )


class Reference:
    def __init__(self, name, input, dim, scale=None, bias=None, mask=None):
        self.name = name
        self.input = exact(input)
        self.scale = exact(scale) if torch.is_tensor(scale) else 1 if scale is None else scale
        product = self.input * self.scale
        shift = 0 if bias is None else exact(bias)
        kept = torch.tensor(True) if mask is None else mask.cpu().view(torch.uint8) != 0
        self.scores = torch.where(kept, product + shift, -math.inf)
        self.kept = kept.expand(self.scores.shape)
        self.dims = dim if isinstance(dim, tuple) else (dim,)

        top = self.largest(self.scores)
        self.top = torch.where(top.isfinite(), top, 0)
        terms = (self.scores - self.top).exp()
        self.total = self.sum(terms)
        self.weights = torch.where(self.kept & (self.total != 0), terms / self.total, 0)
        # Roundings that reach an exponent: of the scores themselves, and of score - maximum.
        self.roundings = 4 + (self.scores - self.top).abs().nan_to_num(0, 0, 0).clamp(max=200)
        if scale is not None or bias is not None:
            sizes = torch.where(self.kept, product.abs() + abs(shift), 0).nan_to_num(0, 0, 0)
            self.roundings = self.roundings + 2 * self.largest(sizes)

    def sum(self, values):
        return values.sum(self.dims, keepdim=True)

    def largest(self, values):
        return values.amax(self.dims, keepdim=True) if values.numel() else self.sum(values)

    def result(self):
        """The result with its dims kept, and the size of the terms that its error grows with."""
        log_total = self.total.log()
        if self.name == "logsumexp":
            size = self.sum(self.weights * self.roundings) + log_total.abs()
            return self.top + log_total, size
        total = torch.where(self.total.isinf(), math.nan, self.total)
        if self.name == "softmax":
            result = torch.where(self.kept, (self.scores - self.top).exp() / total, 0)
            return result, result * self.roundings
        result = torch.where(self.kept, self.scores - self.top - total.log(), -math.inf)
        return result, result.abs() + self.roundings

    def score_gradient(self, upstream, saved_eps, working_eps):
        """The gradient of the scores, and its slack. softmax works from its rounded result."""
        relative = 2 * working_eps * self.roundings + UNDERFLOW / self.weights.clamp(min=1e-300)
        if self.name == "logsumexp":
            gradient = self.weights * upstream.reshape(self.total.shape)
            return gradient, gradient.abs() * relative
        upstream = torch.where(self.kept, upstream, 0)
        if self.name == "softmax":
            error = self.weights * (relative + saved_eps.eps) + saved_eps.eps * saved_eps.tiny
            centred = upstream - self.sum(upstream * self.weights)
            spread = upstream.abs() + self.sum(upstream.abs() * self.weights)
            slack = error * spread + self.weights * self.sum(upstream.abs() * error)
            return self.weights * centred, slack
        log_size = self.weights.log().abs().nan_to_num(0, 0, 0)
        relative = relative + saved_eps.eps * (log_size + saved_eps.tiny)
        slack = self.weights * self.sum(upstream.abs()) * relative + working_eps * upstream.abs()
        return upstream - self.weights * self.sum(upstream), slack


def check(name, input, dim, *, upstream_like=torch.randn_like, **options):
    """Runs an operator forward, and backward if an operand requires grad. Returns the result."""
    operands = {"input": input, "scale": options.get("scale"), "bias": options.get("bias")}
    tensors = {key: value for key, value in operands.items() if torch.is_tensor(value)}
    originals = {key: value.detach().clone() for key, value in tensors.items()}
    result = getattr(fusedops, name)(input, dim, **options)

    wide = any(each.dtype == torch.float64 for each in [result, *tensors.values()])
    eps = torch.finfo(torch.float64 if wide else torch.float32).eps * (2 if wide else 1)
    reference = Reference(
        name, input, dim, operands["scale"], operands["bias"], options.get("mask")
    )
    expected, size = reference.result()
    if name == "logsumexp" and not options.get("keepdim") and expected.ndim:
        expected, size = expected.squeeze(reference.dims), size.squeeze(reference.dims)
    assert result.device == input.device
    assert_within(result, expected, eps * size)

    wanted = {key: value for key, value in tensors.items() if value.requires_grad}
    if wanted:
        if name != "logsumexp" and result.dtype != torch.float64:
            eps = torch.finfo(torch.float32).eps  # backward sees only the result, not the operands
        upstream = upstream_like(result)
        gradients = torch.autograd.grad(result, list(wanted.values()), upstream)
        exactly, slack = reference.score_gradient(exact(upstream), torch.finfo(result.dtype), eps)
        factors = {"input": reference.scale, "scale": reference.input, "bias": 1}
        for (key, operand), gradient in zip(wanted.items(), gradients, strict=True):
            factor = torch.where(
                reference.kept, torch.as_tensor(factors[key], dtype=torch.float64), 0
            )
            terms = torch.where(exactly == 0, 0, exactly * factor)
            loose = (slack * factor.abs()).nan_to_num(0, 0, 0) + 4 * eps * terms.abs()
            assert gradient.dtype == operand.dtype
            shape = operand.shape
            assert_within(gradient, terms.sum_to_size(shape), loose.sum_to_size(shape), key)
    for key, original in originals.items():
        torch.testing.assert_close(tensors[key], original, rtol=0, atol=0, equal_nan=True)
    return result
