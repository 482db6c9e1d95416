"""The operators on logits and on a linear head, under the rest of PyTorch."""

from functools import partial

import pytest
import torch
from inputs import random
from linear_oracle import head, room_for
from meters import counting_products
from token_oracle import loss_of, stats_of, targets
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fusedops
import fusedops.library

NAMES = ["loss", "losses", "stats", "linear loss", "linear losses", "linear stats"]
every_name = pytest.mark.parametrize("name", NAMES)
close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-13)


class Model(torch.nn.Module):
    """One operator with most of its options, or the same in PyTorch's terms."""

    def __init__(self, name, fused=True, **extra):
        super().__init__()
        self.name, self.fused, self.extra = name, fused, extra

    def forward(self, input, weight, bias, target):
        is_linear = self.fused and self.name.startswith("linear")
        logits = None if is_linear else functional.linear(input, weight, bias)
        if self.name.endswith("stats"):
            options = {"scale": input[:, 0].exp(), "softcap": 6.0, "entropy": True}
            index = torch.stack([target.clamp(min=0), target * 0], 1)
            if is_linear:
                stats = fusedops.linear_token_logprobs(
                    input, weight, index, linear_bias=bias, **options
                )
            else:
                stats = (fusedops.token_logprobs if self.fused else stats_of)(
                    logits, index, **options
                )
            return stats[0].sum(1) * stats[1] + stats[2]
        options = {"label_smoothing": 0.1, "scale": 0.8, "z_loss": 0.01, **self.extra}
        options["reduction"] = "none" if self.name.endswith("losses") else "mean"
        if is_linear:
            return fusedops.linear_cross_entropy(input, weight, target, linear_bias=bias, **options)
        if self.fused:
            return fusedops.cross_entropy(logits, target, **options)
        losses = loss_of(logits, target, **{**options, "reduction": "none"})
        return losses if self.name.endswith("losses") else losses.sum() / (target >= 0).sum()


def operands(device, tokens=5, classes=7):
    target = targets((tokens,), classes, device)
    target[1] = -100
    return (*head((tokens,), 3, classes, torch.float64, device), target)


def assert_trains_like_pytorch(model, name, inputs):
    ours, theirs = model(*inputs), Model(name, fused=False)(*inputs)
    upstream = torch.randn_like(theirs)
    close(*([y, *torch.autograd.grad(y, inputs[:3], upstream)] for y in (ours, theirs)))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@every_name
def test_every_order_and_mode_of_derivative(real_device, name):
    *leaves, target = operands(real_device)
    function = partial(Model(name), target=target)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, **options)


@every_name
def test_function_transforms(real_device, name):
    input, weight, bias, target = (each.detach() for each in operands(real_device))
    inputs, many_targets = torch.stack([input, 2 * input]), torch.stack([target, target.flip(0)])

    def transformed(model):
        def total(*args):
            return model(*args).square().sum()

        each = (0, None, None, 0)
        return [
            torch.func.vmap(model, each)(inputs, weight, bias, many_targets),
            torch.func.vmap(torch.func.grad(total, (0, 1)), each)(
                inputs, weight, bias, many_targets
            ),
            torch.func.jacrev(model, 1)(input, weight, bias, target),
            torch.func.hessian(total, 2)(input, weight, bias, target),
        ]

    close(transformed(Model(name)), transformed(Model(name, fused=False)))


def test_a_batch_of_class_weights(real_device):
    logits, target = random((4, 6), torch.float64, real_device), targets((4,), 6, real_device)
    weights = torch.rand(3, 6, dtype=torch.float64, device=real_device)
    close(
        torch.func.vmap(partial(fusedops.cross_entropy, logits, target))(weights),
        torch.stack([functional.cross_entropy(logits, target, each) for each in weights]),
    )


@every_name
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_inference_mode(real_device, name, reentrant):
    inputs = operands(real_device)
    expected = Model(name, fused=False)(*inputs)
    checkpoint(Model(name), *inputs, use_reentrant=reentrant).sum().backward()
    close([each.grad for each in inputs[:3]], list(torch.autograd.grad(expected.sum(), inputs[:3])))
    with torch.inference_mode():
        close(Model(name)(*inputs), expected)


@every_name
def test_meta_tensors_and_subclasses(name):
    inputs = operands("cpu")
    on_meta = [each.detach().to("meta").requires_grad_(each.requires_grad) for each in inputs]
    result = Model(name)(*on_meta)
    assert result.is_meta and torch.autograd.grad(result.sum(), on_meta[1])[0].shape == (7, 3)
    paired = TwoTensor(inputs[1].detach(), 2 * inputs[1].detach()).requires_grad_()
    (gradient,) = torch.autograd.grad(Model(name)(inputs[0], paired, *inputs[2:]).sum(), paired)
    close(gradient.a, torch.autograd.grad(Model(name)(*inputs).sum(), inputs[1])[0])


@every_name
def test_one_graph_serves_every_size(real_device, name):
    backend = "inductor" if name.endswith("loss") else "aot_eager"
    model = torch.compile(Model(name), fullgraph=True, dynamic=True, backend=backend)
    assert_trains_like_pytorch(model, name, operands(real_device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_like_pytorch(model, name, operands(real_device, 9, 300))


def test_a_compiled_mean_takes_three_products_and_may_wait(real_device):
    inputs = operands(real_device)
    model = Model("linear loss", skip_ignored=True, check_targets=True)
    model = torch.compile(model, fullgraph=True, backend="aot_eager")
    with counting_products() as products:
        assert_trains_like_pytorch(model, "linear loss", inputs)
    assert products == [(4, 3), (4, 7), (7, 4)]
    with pytest.raises(IndexError, match="out of bounds"):
        model(*inputs[:3], inputs[3] + 7)


@pytest.mark.parametrize("name", ["loss", "stats", "linear loss"])
@pytest.mark.parametrize("strict", [False, True])
def test_export(real_device, name, strict):
    tokens = {0: torch.export.Dim("tokens")}
    inputs = tuple(each.detach() for each in operands(real_device))
    program = torch.export.export(
        Model(name), inputs, dynamic_shapes=(tokens, None, None, tokens), strict=strict
    )
    assert "tokens.default" in str(program.graph)
    assert_trains_like_pytorch(program.module(), name, operands(real_device, 11))


@pytest.mark.parametrize("form", [0, 1, 4])
def test_opcheck(real_device, form):
    input, weight, bias, target = operands(real_device)
    ops, logits = torch.ops.fusedops, random((5, 7), torch.float64, real_device)
    scale = random((5,), torch.float64, real_device) if form == 4 else None
    tokens = (
        target.abs() % 7 if form == 4 else target,
        None,
        scale,
        1.0,
        5.0,
        form,
        -100,
        0.0,
        0.0,
    )
    linear = (input, weight, bias, None, input.dtype, room_for(2, weight))
    for forward, backward, first, forms, wanted in [
        (ops.tokens, ops.tokens_backward, (logits, 1), (), (True,)),
        (ops.linear_tokens, ops.linear_tokens_backward, linear, [form == 1] * 3, [True] * 3),
    ]:
        tokens = (*tokens[:9], None, 0, False)
        arguments = (*first, *tokens, input.dtype, True, *forms)
        torch.library.opcheck(forward, arguments)
        results = forward(*arguments)
        arguments = (*first, *tokens, *results[3:5], *results[:3], *wanted, form == 4)
        torch.library.opcheck(
            backward, tuple(each.detach() if torch.is_tensor(each) else each for each in arguments)
        )
    torch.library.opcheck(ops.checked_target, (target, 7, -100))


def test_autocast_gives_fp32(real_device):
    logits, target = random((4, 9), torch.bfloat16, real_device), targets((4,), 9, real_device)
    with torch.autocast(real_device, torch.bfloat16):
        ours, theirs = (
            fusedops.cross_entropy(logits, target),
            functional.cross_entropy(logits, target),
        )
    assert ours.dtype == theirs.dtype == torch.float32
    torch.testing.assert_close(ours.double(), loss_of(logits.double(), target), rtol=3e-7, atol=0)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_probabilities_as_target(real_device, reduction):
    input, weight, bias, _ = operands(real_device)
    target = random((5, 7), torch.float64, real_device).softmax(1)
    options = {"weight": bias.detach().abs(), "reduction": reduction, "label_smoothing": 0.2}
    logits = functional.linear(input, weight)
    expected = functional.cross_entropy(logits, target, **options)
    close(fusedops.cross_entropy(logits, target, **options), expected)
    close(
        fusedops.linear_cross_entropy(input, weight, target, options=object(), **options), expected
    )


def test_a_weight_with_more_dims(real_device):
    input, weight, bias = (
        random(s, torch.float64, real_device) for s in [(5, 3), (7, 2, 3), (7, 2)]
    )
    target = targets((5, 2), 7, real_device)
    expected = functional.cross_entropy(torch.einsum("nh,cdh->ncd", input, weight) + bias, target)
    close(fusedops.linear_cross_entropy(input, weight, target, linear_bias=bias), expected)


def test_a_gradient_is_handed_over_without_a_copy(real_device):
    input, weight, _, target = operands(real_device)
    loss = fusedops.linear_cross_entropy(input, weight, target)
    address = loss.grad_fn.formed[1].data_ptr()
    (3 * loss).backward()
    assert weight.grad.data_ptr() == address
