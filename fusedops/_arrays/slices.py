"""The slice operators on arrays that are not PyTorch's."""

from typing import Any

from fusedops import _C
from fusedops._spec import slices as spec
from fusedops._spec.arguments import exceeds_fp32
from fusedops._spec.dialect import promoted
from fusedops._spec.frameworks import is_number
from fusedops._spec.slices import Scores, SliceOperator

from .dlpack import DIALECT, Call, View, capsule


def _operand(call: Call, name: str, value: Any) -> tuple[View | None, float | None]:
    """As an array, or else as a number."""
    if value is None:
        return None, None
    if is_number(value):
        return None, float(value)
    return call.not_a_number(name, value), None


def over_slices(
    operator: SliceOperator,
    input: Any,
    dim: Any,
    keepdim: bool,
    scale: Any,
    bias: Any,
    mask: Any,
    dtype: Any,
    out: Any,
) -> Any:
    with Call("input", input, out) as call:
        input = call.floats("input", input)
        scale, scale_number = _operand(call, "scale", scale)
        bias, bias_number = _operand(call, "bias", bias)
        floats = [each for each in (input, scale, bias) if each is not None]
        wanted = promoted(floats, DIALECT) if dtype is None else call.dtype_name(dtype)
        if mask is not None:
            mask = call.view("mask", mask)
            spec.check_mask(mask, DIALECT)
        number = 1.0 if scale_number is None else scale_number
        shape = spec.shape_of(Scores(input, scale, number, bias, mask))
        dims = spec.checked_dims(operator, shape, dim, keepdim)
        shape = spec.result_shape(operator, shape, dims, keepdim)
        result = call.result("out", out, shape, wanted, dtype is not None)
        if bias_number is not None:
            # In the arithmetic's dtype, since an fp64 array would make all of it fp64.
            is_wide = any(each.dtype == "float64" for each in (result, *floats))
            is_wide |= exceeds_fp32(bias_number)
            bias = call.number("bias", bias_number, "float64" if is_wide else "float32")
        scores = input.capsule, capsule(scale), number, capsule(bias), capsule(mask)
        getattr(_C, operator.name)(
            call.allocator, call.stream, *scores, dims, *operator.binding_options, result.capsule
        )
    return result.array
