"""The fused head against float64. Its logits are never rounded, so its bounds are fixed, and far
below PyTorch's own error."""

import torch
from linear_oracle import head
from token_oracle import loss_of, stats_of, targets
from torch.nn import functional

import fusedops

BF16 = torch.bfloat16
BAND = 256
IN_NORM, IN_EACH_ROW, OF_SCALE = 4e-3, 1e-2, 1e-4
UNDERFLOW = 1e-33  # a smaller row comes from probabilities that fp32 flushes to 0
ON_A_SHARD = 1e-18  # where other ranks dwarf a row, its factor stops at 2^-80 of its target's


def room_for(bands, weight):
    classes, hidden = weight.shape
    return int((bands + 0.5) * BAND * (2.2 * (classes + 64) + 6 * hidden + 256))


def assert_gradient(actual, expected, name, terms=None):
    """A class's row sums over tokens, whose terms may cancel. `terms` has their norm."""
    error = (actual.double() - expected).flatten(0, -2) if actual.ndim > 1 else actual - expected
    assert error.norm() <= IN_NORM * expected.norm(), name
    if actual.ndim > 1:
        sizes = expected.flatten(0, -2).norm(dim=1)
        least = (sizes.median() / 2 if terms is None else terms) if name == "weight" else 1e-36
        assert (error.norm(dim=1) <= IN_EACH_ROW * sizes.clamp(min=least)).all(), name


def _exactly(operands, index, stats, options):
    """The leaves, the hidden states that count, the logits and the results, all in float64."""
    rounded = [operands[0].to(BF16), operands[1].to(BF16), *operands[2:]]
    leaves = [None if x is None else x.detach().double().requires_grad_() for x in rounded]
    first = index if index.ndim < operands[0].ndim else index[..., 0]
    states = torch.where((first == -100)[..., None], 0, leaves[0])
    options = {key: x.double() if torch.is_tensor(x) else x for key, x in options.items()}
    if leaves[3] is not None:
        options["scale"] = leaves[3]
    logits = functional.linear(states, *leaves[1:3])
    results = stats_of(logits, index, **options) if stats else [loss_of(logits, index, **options)]
    return leaves, states.detach(), logits, results


def check(
    operands, index, *, stats=False, used=slice(None), atol=2e-5, limit=None, shard=None, **options
):
    """Returns the results and gradients. `used` are the results that get an upstream gradient, and
    `shard` is a slice of the classes, for the form across ranks."""
    scale = options.get("scale")
    operands = [*operands, scale if torch.is_tensor(scale) else None]
    parts = [..., shard or ..., shard or ..., ...]
    own = [
        x if x is None or part is ... else x[part] for x, part in zip(operands, parts, strict=True)
    ]
    module = fusedops.distributed if shard else fusedops
    ours = {"linear_bias": own[2], "max_workspace_bytes": limit, **options}
    ours |= {"vocab_start": shard.start} if shard else {}
    if stats:
        results = [
            x for x in module.linear_token_logprobs(*own[:2], index, **ours) if x is not None
        ]
    else:
        results = [module.linear_cross_entropy(*own[:2], index, dtype=torch.float32, **ours)]
    leaves, states, logits, wanted = _exactly(operands, index, stats, options)
    torch.testing.assert_close([x.double() for x in results], wanted, rtol=2e-5, atol=atol)

    places = [i for i, each in enumerate(operands) if each is not None and each.requires_grad]
    if not places:
        return results
    # A power of two, or a mean's gradient would be rounded again.
    upstream = [torch.randn_like(x) if x.ndim else x.new_tensor(-2) for x in results[used]]
    found = torch.autograd.grad(results[used], [own[i] for i in places], upstream)
    *expected, of_logits = torch.autograd.grad(
        wanted[used], [*(leaves[i] for i in places), logits], [each.double() for each in upstream]
    )
    terms = (of_logits * states.norm(dim=-1, keepdim=True)).flatten(0, -2).norm(dim=0)
    least = ON_A_SHARD if shard else UNDERFLOW
    for i, actual, truth in zip(places, found, expected, strict=True):
        assert actual.dtype == operands[i].dtype
        if i == 3:
            assert (actual - truth).norm() <= OF_SCALE * truth.norm(), "scale"
        else:
            name = ["input", "weight", "bias"][i]
            assert_gradient(actual, truth[parts[i]], name, terms[parts[1]] + least)
    return [*results, *found]


def problem(device, tokens=(300,), hidden=72, classes=403, bias=True, ignored=0.0):
    operands = head(tokens, hidden, classes, BF16, device, bias)
    return operands, targets(tokens, classes, device, ignored=ignored)
