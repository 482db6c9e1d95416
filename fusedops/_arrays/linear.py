"""The linear forms on NumPy or CuPy arrays, whose library allocates for C's loop."""

from types import SimpleNamespace
from typing import Any

from fusedops import _C
from fusedops._spec.linear import Loop, Matrix, check_head
from fusedops._spec.tokens import FORMS, Results, Tokens, keeps_fp32_logits, with_arrays

from .dlpack import Call, View, capsule
from .libraries import numpy_dtype
from .tokens import TokenCall, arrays_of, first_out


def _as_array(matrix: Matrix) -> Any:
    import numpy

    owner, address, name, shape, strides = matrix
    dtype = numpy.dtype(numpy_dtype(name))
    # As bits, since the interface has no name for bfloat16.
    interface = {"typestr": f"u{dtype.itemsize}", "data": (address, False), "version": 3}
    interface |= {"shape": shape, "strides": strides}
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def _multiply(
    left: Matrix, right: Matrix, bias: Matrix | None, into: Matrix, _: bool, spare_bytes: int
) -> None:
    """A weight that is strided or of another dtype is copied, a few classes at a time."""
    import numpy

    states, weight, logits = _as_array(left), _as_array(right).T, _as_array(into)
    if weight.dtype == logits.dtype and (weight.flags.c_contiguous or weight.flags.f_contiguous):
        numpy.matmul(states, weight.T, out=logits)
    else:
        step = spare_bytes // (weight.shape[1] * logits.itemsize) or 1
        for start in range(0, len(weight), step):
            part = slice(start, start + step)
            copied = numpy.ascontiguousarray(weight[part], logits.dtype)
            numpy.matmul(states, copied.T, out=logits[:, part])
            del copied
    if bias is not None:
        logits += _as_array(bias)


def _checked_head(call: Call, input: Any, weight: Any, bias: Any) -> tuple[View, View, View | None]:
    def taken(name: str, array: Any) -> View:
        return call.floats(name, call.adopted(name, array))

    input, weight = taken("input", input), taken("linear_weight", weight)
    bias = None if bias is None else taken("linear_bias", bias)
    check_head(input.shape, weight.shape, None if bias is None else bias.shape)
    for name, view in (("linear_weight", weight), ("linear_bias", bias)):
        if view is not None and view.dtype != input.dtype:
            raise RuntimeError(f"{name} has dtype {view.dtype}: expected {input.dtype}, as input")
    return input, weight, bias


def _adopted(call: Call, tokens: Tokens) -> Tokens:
    def adopted(name: str, array: Any) -> Any:
        return None if array is None else call.adopted(name, array)

    indices = adopted(FORMS[tokens.form].index_name, tokens.indices)
    weight, scale = adopted("weight", tokens.weight), adopted("scale", tokens.scale)
    token_weight = adopted("token_weight", tokens.token_weight)
    return with_arrays(tokens, indices, weight, scale, token_weight, None)


def from_head(
    input: Any,
    linear_weight: Any,
    bias: Any,
    limit: int,
    tokens: Tokens,
    dtype: Any,
    check_targets: bool,
    skip_ignored: bool,
    out: Any,
) -> Results:
    with Call("input", input, first_out(out)) as call:
        library = call.use_library_of(first_out(out))
        states, weight, bias = _checked_head(call, input, linear_weight, bias)
        checked = TokenCall(call, _adopted(call, tokens), states.shape[:-1], weight.shape[0])
        if check_targets:
            checked.check_targets()
        wanted = states.dtype if dtype is None else call.dtype_name(dtype)
        results = checked.results(states.dtype, wanted, dtype is not None, out)

        unrounded = keeps_fp32_logits(tokens) or results.picked.dtype in ("float32", "float64")
        # NumPy has no product in bfloat16, nor one that widens.
        is_widened = states.dtype == "bfloat16" or (states.dtype == "float16" and unrounded)
        products = "float32" if is_widened and not call.on_cuda else states.dtype
        loop = Loop(
            weight.capsule,
            capsule(bias),
            None,
            products,
            limit,
            _multiply,
            takes_any_weight=True,
            unrounded=unrounded,
        )
        written = Results(*map(capsule, results))
        given = call.stream, states.capsule, checked.exported, checked.vocabulary, written
        size, _, is_fused, _ = _C.linear_workspace(None, *given, loop)
        if skip_ignored and not is_fused:  # the fused head skips them without a wait
            is_counted = checked.tokens.indices != tokens.ignore_index
            rows = call.view_own("rows", library.flatnonzero(is_counted))
            loop = loop._replace(rows=rows.capsule)
            size, *_ = _C.linear_workspace(None, *given, loop)
        workspace = call.view_own("workspace", call.empty((size,), "uint8"))
        _C.linear(call.allocator, *given, loop, workspace.capsule)
    return arrays_of(results)
