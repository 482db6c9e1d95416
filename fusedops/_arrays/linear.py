"""The linear forms on NumPy or CuPy arrays, whose library allocates for C's loop."""

from typing import Any

from fusedops import _C
from fusedops._spec.linear import Model
from fusedops._spec.tokens import FORMS, Results, Tokens, keeps_fp32_logits, with_arrays

from . import soft
from .dlpack import Call, capsule
from .heads import checked_model, loop_of
from .tokens import TokenCall, arrays_of, first_out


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
        states, weight, _ = model = checked_model(call, Model(input, linear_weight, bias))
        checked = TokenCall(call, _adopted(call, tokens), states.shape[:-1], weight.shape[0])
        if check_targets:
            checked.check_targets()
        wanted = states.dtype if dtype is None else call.dtype_name(dtype)
        results = checked.results(states.dtype, wanted, dtype is not None, out)

        if checked.holds_probabilities:
            soft.on_head(call, model, None, limit, checked.as_soft(), results)
            return arrays_of(results)
        loop = loop_of(call, model, limit, keeps_fp32_logits(tokens), results.picked)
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
