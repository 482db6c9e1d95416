"""The losses against soft targets in PyTorch's machinery, on other arrays, and with bad input."""

import io
import math
import pickle

import pytest
import soft_oracle
import torch
from soft_oracle import BETAS, model, probabilities

import fusedops

BF16 = torch.bfloat16


def case_of(name, device="cpu", dtype=torch.float64, tokens=5):
    """A function of its trained operands, and those."""
    classes, beta = 16, {"forward": 0.0, "reverse": 1.0}.get(name.split()[-1], 0.4)
    student, teacher = (
        model(tokens, 8, classes, dtype, device),
        model(tokens, 24, classes, dtype, device, False),
    )
    logits, others = [(each[0] @ each[1].T).detach() for each in (student, teacher)]
    target = probabilities((tokens, classes), dtype, device, grad=True)
    mask, scale = (
        torch.arange(tokens, device=device) != 1,
        logits.new_tensor(0.8, requires_grad=True),
    )
    options = {"beta": beta, "temperature": 1.5, "mask": mask}
    if name.startswith("divergence"):
        return lambda z: fusedops.divergence(z, others, **options), [logits.requires_grad_()]
    if name == "cross_entropy":
        return (
            lambda z, p, s: fusedops.cross_entropy(z, p, scale=s, label_smoothing=0.1, softcap=9.0),
            [logits.requires_grad_(), target, scale],
        )
    if name == "linear_cross_entropy":
        return lambda x, w: fusedops.linear_cross_entropy(x, w, target.detach()), student[:2]
    return (
        lambda x, w, b: fusedops.linear_divergence(x, w, *teacher[:2], linear_bias=b, **options),
        student,
    )


NAMES = [
    "divergence forward",
    "divergence",
    "divergence reverse",
    "cross_entropy",
    "linear_divergence",
    "linear_cross_entropy",
]
every_case = pytest.mark.parametrize("name", NAMES)


def both_ways(function, leaves):
    loss = function(*leaves)
    return loss.detach(), *torch.autograd.grad(loss * 3, leaves)


@every_case
def test_derivatives_of_any_order(name):
    function, leaves = case_of(name, tokens=3)
    assert torch.autograd.gradcheck(
        function, leaves, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@every_case
def test_transforms(real_device, name):
    function, (first, *others) = case_of(name, real_device)
    batch, others = torch.stack([first, first * 0.5]).detach(), [each.detach() for each in others]
    gradients, losses = torch.func.vmap(torch.func.grad_and_value(lambda x: function(x, *others)))(
        batch
    )
    for at, each in enumerate(batch):
        loss, gradient = both_ways(lambda x: function(x, *others), [each.clone().requires_grad_()])
        torch.testing.assert_close((losses[at], 3 * gradients[at]), (loss, gradient))


@every_case
def test_compile(real_device, name):
    function, leaves = case_of(name, real_device, torch.float32)
    torch.compiler.reset()
    backend = "inductor" if real_device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    torch.testing.assert_close(both_ways(compiled, leaves), both_ways(function, leaves))


@every_case
def test_meta_tensors(name):
    function, leaves = case_of(name, "meta", torch.float32)
    assert [each.shape for each in both_ways(function, leaves)] == [
        (),
        *(each.shape for each in leaves),
    ]


@every_case
def test_checkpointing_and_inference_mode(real_device, name):
    function, leaves = case_of(name, real_device)
    expected = both_ways(function, leaves)

    def checkpointed(*operands):
        return torch.utils.checkpoint.checkpoint(function, *operands, use_reentrant=False)

    torch.testing.assert_close(both_ways(checkpointed, leaves), expected)
    with torch.inference_mode():
        torch.testing.assert_close(function(*leaves), expected[0])


@pytest.mark.gpu
@every_case
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_graph_replays_and_nothing_waits(name, dtype):
    function, leaves = case_of(name, "cuda", dtype)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_ways(function, leaves)
        with torch.cuda.graph(graph, stream=stream):
            captured = both_ways(function, leaves)
        leaves[0].detach().mul_(0.5)
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = both_ways(function, leaves)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(captured, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_autocast(real_device, dtype):
    student, teacher = (
        model(20, 16, 100, device=real_device)[:2],
        model(20, 8, 100, BF16, real_device, False)[:2],
    )
    with torch.autocast(real_device, dtype):
        loss = fusedops.linear_divergence(*student, *teacher)
    found = torch.autograd.grad(loss, student)
    rounded = [soft_oracle.in_float64(each.to(dtype)) for each in (*student, *teacher)]
    expected, _ = soft_oracle.linear_divergence(*rounded)
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for actual, wanted in zip(found, torch.autograd.grad(expected, rounded[:2]), strict=True):
        assert (
            actual.dtype == torch.float32 and (actual.cpu() - wanted).norm() < 8e-3 * wanted.norm()
        )


@pytest.mark.parametrize("beta", BETAS)
def test_the_composed_form_is_as_right_as_the_kernel(beta):
    teacher = torch.randn(4, 50)
    logits = teacher + 1e-3 * torch.randn(4, 50)
    logits[:, :5] = teacher[:, :5] = -math.inf

    def loss(z):
        return fusedops.divergence(z, teacher, beta=beta)

    direction = torch.randn(4, 50)
    value, slope = torch.func.jvp(loss, (logits,), (direction,))
    expected, gradient = both_ways(loss, [logits.requires_grad_()])
    torch.testing.assert_close(
        (value, 3 * slope), (expected, (gradient * direction).sum()), rtol=2e-3, atol=0
    )


def test_the_teacher_gets_no_gradient():
    student, teacher = model(4, 8, 10)[:2], model(4, 6, 10)[:2]
    fusedops.linear_divergence(*student, *teacher).backward()
    fusedops.divergence(student[0] @ student[1].T, teacher[0] @ teacher[1].T).backward()
    assert [each.grad is None for each in (*student, *teacher)] == [False, False, True, True]
    assert not fusedops.divergence(torch.zeros(6), teacher[0][0]).requires_grad


def test_the_module_traces_exports_and_pickles():
    module, operands = (
        fusedops.nn.Divergence(beta=0.5, temperature=2.0),
        tuple(torch.randn(2, 3, 9)),
    )
    expected = fusedops.divergence(*operands, beta=0.5, temperature=2.0)
    torch.export.save(torch.export.export(module, operands), saved := io.BytesIO())
    traced = torch.fx.symbolic_trace(lambda z, y: module.forward(z, y))
    for each in (pickle.loads(pickle.dumps(module)), torch.export.load(saved).module(), traced):
        assert torch.equal(each(*operands), expected)


def test_out():
    logits, teacher, out = *torch.randn(2, 3, 9), torch.empty(6, dtype=torch.float64)[::2]
    assert fusedops.divergence(logits, teacher, reduction="none", out=out) is out
    torch.testing.assert_close(
        out, soft_oracle.divergence(logits.double(), teacher.double(), reduction="none")
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_other_arrays(xp, dtype, reduction):
    student, teacher = (
        model((2, 4), 8, 30, dtype, grad=False),
        model((2, 4), 5, 30, dtype, grad=False),
    )
    logits, others = student[0] @ student[1].T, teacher[0] @ teacher[1].T
    mask, target = torch.rand(2, 4) < 0.7, others.softmax(-1)
    classes = torch.tensor([True, False, True, True])[:, None]
    calls = [
        (fusedops.divergence, [logits, others], {"mask": mask, "beta": 0.5}),
        (
            fusedops.cross_entropy,
            [logits, target * classes],
            {"mask": classes, "label_smoothing": 0.1},
        ),
        (
            fusedops.linear_divergence,
            [*student[:2], *teacher[:2]],
            {"mask": mask, "teacher_bias": teacher[2], "details": ("entropy", "argmax")},
        ),
        (
            fusedops.linear_cross_entropy,
            [*student[:2], target],
            {"token_weight": torch.rand(4, 2).T, "details": ("mean_logit",)},
        ),
    ]
    for function, operands, options in calls:
        expected = function(*operands, reduction=reduction, **options)
        operands, options = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda each: xp.asarray(each.numpy()), (operands, options)
        )
        found = torch.utils._pytree.tree_map(
            lambda each: torch.from_dlpack(each).cpu(),
            function(*operands, reduction=reduction, **options),
        )
        torch.testing.assert_close(
            found, expected, **{"rtol": 2e-3, "atol": 2e-3} if dtype == torch.float16 else {}
        )


Z, X, W = torch.zeros(2, 5), torch.zeros(2, 3), torch.zeros(5, 3)


@pytest.mark.parametrize(
    ("operands", "options", "error", "message"),
    [
        (
            (Z, torch.zeros(2, 8)),
            {},
            RuntimeError,
            r"teacher_logits has 8 classes and logits has 5: .* teacher_logits\[\.\.\., :5\]",
        ),
        (
            (Z, Z[:, :4]),
            {},
            RuntimeError,
            r"has 4 classes and logits has 5: .* in logits\[\.\.\., :4\]",
        ),
        ((Z.numpy(), Z[:, :4].numpy()), {}, RuntimeError, "has 4 classes and logits has 5"),
        (
            (X, W, X, torch.zeros(8, 3)),
            {},
            RuntimeError,
            r"teacher_weight has 8 classes and linear_weight has 5: .* teacher_weight\[:5\]",
        ),
        ((Z, Z[:1]), {}, RuntimeError, r"teacher_logits has shape \[1, 5\]"),
        ((Z[0, 0], Z[0, 0]), {}, RuntimeError, "logits has no dims"),
        ((Z, Z.long()), {}, NotImplementedError, "teacher_logits has dtype torch.int64"),
        ((Z, [0.0]), {}, TypeError, "teacher_logits is of type list"),
        ((Z, Z), {"beta": 1.5}, ValueError, "beta is 1.5"),
        ((Z, Z), {"beta": math.nan}, ValueError, "beta is nan"),
        ((Z, Z), {"temperature": 0}, ValueError, "temperature is 0"),
        ((Z, Z), {"temperature": 1e-60}, ValueError, "temperature is 1e-60"),
        ((Z.numpy(), Z.numpy()), {"temperature": 1e-60}, ValueError, "temperature is 1e-60"),
        ((Z, Z), {"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        ((Z, Z), {"mask": torch.ones(2)}, RuntimeError, "mask has dtype"),
        ((Z, Z), {"mask": Z > 0}, RuntimeError, r"mask has shape \[2, 5\]: expected \[2\]"),
        ((X, W, X[:1], W), {}, RuntimeError, r"teacher_input has shape \[1, 3\]"),
        ((X, W, X, W[:, :2]), {}, RuntimeError, r"teacher_weight has shape \[5, 2\]"),
        ((X, W, X, W.half()), {}, RuntimeError, "teacher_weight has dtype .* as teacher_input"),
        ((X, W, X, W), {"teacher_bias": X[0]}, RuntimeError, r"teacher_bias has shape \[3\]"),
        ((X, W, X, W), {"teacher_softcap": -1}, ValueError, "teacher_softcap is -1"),
        ((X, W, X, W), {"teacher_scale": 1e50}, ValueError, "teacher_scale is 1e"),
        ((X, W, X, W), {"details": ("lse",)}, ValueError, "details has 'lse'"),
    ],
)
def test_bad_input(operands, options, error, message):
    function = fusedops.divergence if len(operands) == 2 else fusedops.linear_divergence
    with pytest.raises(error, match=message) as caught:
        function(*operands, **options)
    assert "\n" not in str(caught.value)
