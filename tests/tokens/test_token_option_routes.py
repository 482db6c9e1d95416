"""The per-token options on every route of PyTorch's, in modules, and on other arrays."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from inputs import random
from linear_oracle import head
from option_oracle import DETAILS, FORMULAS, LOSS_DETAILS, check_options
from token_oracle import targets
from torch.testing._internal.two_tensor import TwoTensor

import fusedops

every_name = pytest.mark.parametrize("name", FORMULAS)
close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-13)


def call_of(name, device="cpu", **more):
    """Arguments with every option that the function has. Class weights are not trained."""
    input, weight, _ = head((6,), 3, 7, torch.float64, device)
    is_loss = "cross_entropy" in name
    index = targets((6,) if is_loss else (6, 3), 7, device, 0.2)
    index[1] = -100
    args = [input, weight] if "linear" in name else [random((6, 7), torch.float64, device)]
    options = {
        "scale": (1 + random((1,), torch.float64, device) / 9).detach().requires_grad_(),
        "softcap": 6.0,
    }
    if is_loss:
        options["token_weight"] = random((6,), torch.float64, device)
        options |= {"weight": torch.rand(7).to(input) + 0.1, "label_smoothing": 0.1}
    else:
        options |= {"ignore_index": -100, "entropy": True}
    if name == "cross_entropy":
        options["mask"] = (
            (torch.rand(6, 7) < 0.6).to(device).scatter(1, index.clamp(min=0)[:, None], True)
        )
    else:
        options["details"] = LOSS_DETAILS if is_loss else DETAILS
    return [*args, index], options | more


class Model(torch.nn.Module):
    """The function with its tensors as positional arguments."""

    def __init__(self, name, args, options):
        super().__init__()
        self.name, self.count = name, len(args)
        self.keys = [key for key, value in options.items() if torch.is_tensor(value)]
        self.others = {key: value for key, value in options.items() if key not in self.keys}

    def tensors(self, args, options):
        return (*args, *[options[key] for key in self.keys])

    def forward(self, *tensors):
        named = dict(zip(self.keys, tensors[self.count :], strict=True))
        return getattr(fusedops, self.name)(*tensors[: self.count], **named, **self.others)

    def through(self, run):
        """For check_options."""
        return lambda *args, **options: run(*self.tensors(args, options))


def differentiable(name, args, options):
    """One tensor as a function of the trained ones, and these."""
    model = Model(name, args, options)
    tensors = model.tensors(args, options)
    places = [i for i, each in enumerate(tensors) if each.requires_grad]

    def function(*trained):
        given = dict(zip(places, trained, strict=True))
        made = model(*[given.get(i, each) for i, each in enumerate(tensors)])
        made = made[0] if "details" in options else made
        return made if torch.is_tensor(made) else made[0].sum(1) * made[1] + made[2]

    return function, [tensors[i] for i in places]


@every_name
def test_every_order_and_mode_of_derivative(real_device, name):
    for more in [{}, {"reduction": "none"}][: 1 + ("cross_entropy" in name)]:
        function, leaves = differentiable(name, *call_of(name, real_device, **more))
        options = {"check_batched_grad": True, "fast_mode": True}
        assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, **options)


@every_name
def test_the_composition(real_device, name):
    args, options = call_of(name, real_device)
    with torch.autograd.forward_ad.dual_level():
        check_options(name, *args, **options)


@every_name
def test_vmap(real_device, name):
    args, options = call_of(name, real_device)
    model = Model(name, args, options)
    tensors = [each.detach() for each in model.tensors(args, options)]
    dims = [None if each.shape[0] == 7 else 0 for each in tensors]
    others = [
        each if dim is None else each.flip(0) for each, dim in zip(tensors, dims, strict=True)
    ]
    both = [
        a if dim is None else torch.stack([a, b])
        for a, b, dim in zip(tensors, others, dims, strict=True)
    ]
    stacked = torch.utils._pytree.tree_map(
        lambda *pair: torch.stack(pair), model(*tensors), model(*others)
    )
    close(torch.func.vmap(model, tuple(dims))(*both), stacked)

    function, leaves = differentiable(name, args, options)
    wanted = torch.autograd.grad(function(*leaves).sum(), leaves)
    gradient = torch.func.grad(lambda *each: function(*each).sum(), tuple(range(len(leaves))))
    found = torch.func.vmap(gradient)(*[each.detach().expand(2, *each.shape) for each in leaves])
    close([each[1] for each in found], list(wanted))


@every_name
def test_compile(real_device, name):
    torch.compiler.reset()
    args, options = call_of(name, real_device)
    model = Model(name, args, options)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    check_options(name, *args, function=model.through(compiled), **options)


@every_name
def test_export_and_fx(name):
    args, options = call_of(name)
    model = Model(name, args, options)
    program = torch.export.export(model, model.tensors(args, options))
    check_options(name, *args, function=model.through(program.module()), **options)

    def function(first, options):
        return getattr(fusedops, name)(
            first, *args[1:], **model.others, **{key: options[key] for key in model.keys}
        )

    traced = torch.fx.symbolic_trace(function)
    check_options(
        name, *args, function=lambda first, *_, **options: traced(first, options), **options
    )


@every_name
def test_meta_tensors_and_subclasses(name):
    args, options = call_of(name)
    model = Model(name, args, options)
    tensors, leaves = model.tensors(args, options), torch.utils._pytree.tree_leaves
    expected = leaves(model(*tensors))
    on_meta = leaves(model(*[each.to("meta") for each in tensors]))
    assert [(each.shape, each.dtype) for each in on_meta] == [
        (each.shape, each.dtype) for each in expected
    ]
    paired = leaves(model(TwoTensor(tensors[0].detach(), 2 * tensors[0].detach()), *tensors[1:]))
    close([each.a for each in paired], expected)


@every_name
def test_other_arrays(xp, name):
    args, options = call_of(name)

    def converted(value):
        return xp.asarray(value.detach().numpy()) if torch.is_tensor(value) else value

    def back(array):
        assert isinstance(array, xp.ndarray)
        return torch.from_dlpack(array).cpu()

    made = getattr(fusedops, name)(
        *map(converted, args), **{k: converted(v) for k, v in options.items()}
    )
    close(torch.utils._pytree.tree_map(back, made), getattr(fusedops, name)(*args, **options))


def test_details_beside_out_and_many_dims():
    for dims in (2, 64):
        input, weight, _ = head((1,) * (dims - 2) + (3,), 4, 5)
        target, out = targets(input.shape[:-1], 5), torch.empty(())
        options = {"details": LOSS_DETAILS, "token_weight": torch.rand(target.shape)}
        with torch.no_grad():
            loss, details = fusedops.linear_cross_entropy(input, weight, target, out=out, **options)
        options["token_weight"] = options["token_weight"].flatten()
        flat = fusedops.linear_cross_entropy(input.view(3, 4), weight, target.flatten(), **options)
        assert loss is out
        torch.testing.assert_close((loss, {k: v.flatten() for k, v in details.items()}), flat)


def test_modules():
    (logits, target), options = call_of("cross_entropy")
    given = {key: options.pop(key) for key in ("token_weight", "mask")}
    module = fusedops.nn.CrossEntropyLoss(
        **options | {"scale": torch.nn.Parameter(options["scale"])}
    )
    assert [name for name, _ in module.named_parameters()] == ["scale"]
    close(
        module(logits, target, **given), fusedops.cross_entropy(logits, target, **options, **given)
    )

    (input, _, target), options = call_of("linear_cross_entropy")
    given = {"token_weight": options.pop("token_weight")}
    module = fusedops.nn.LinearCrossEntropyLoss(3, 7, dtype=input.dtype, **options)
    expected = fusedops.linear_cross_entropy(
        input, module.linear.weight, target, **options, **given
    )
    close(module(input, target, **given), expected)
    del module.details  # as one that was pickled before there were any
    torch.save(module, stored := io.BytesIO())
    stored.seek(0)
    close(torch.load(stored, weights_only=False)(input, target, **given), expected[0])


@pytest.mark.parametrize("make", [torch.tensor, np.array])
@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("token_logprobs", {"details": "argmax"}, TypeError, "details is of type str"),
        (
            "token_logprobs",
            {"details": ("max",)},
            ValueError,
            "details has 'max': expected 'argmax'",
        ),
        ("token_logprobs", {"details": ("entropy",)}, ValueError, "or else entropy=True"),
        ("token_logprobs", {"ignore_index": 0.5}, TypeError, "ignore_index is of type float"),
        (
            "token_logprobs",
            {"ignore_index": -1},
            IndexError,
            r"index\[1\] is -100.*or ignore_index",
        ),
        ("cross_entropy", {"token_weight": 2.0}, TypeError, "token_weight is of type float"),
        ("cross_entropy", {"token_weight": [1.0]}, RuntimeError, r"token_weight has shape \[1\]"),
        ("cross_entropy", {"mask": [1.0]}, RuntimeError, "mask has dtype"),
        ("cross_entropy", {"mask": [True] * 2}, RuntimeError, r"mask has shape \[2\].*\[2, 3\]"),
        ("cross_entropy", {"mask": [[[True]]]}, RuntimeError, "mask has shape"),
        ("cross_entropy", {"scale": [1.0, 2.0]}, RuntimeError, "scale has shape.*one element"),
    ],
)
def test_errors(make, name, options, error, message):
    options = {key: make(each) if isinstance(each, list) else each for key, each in options.items()}
    with pytest.raises(error, match=message):
        getattr(fusedops, name)(make([[0.0] * 3] * 2), make([0, -100]), **options)
