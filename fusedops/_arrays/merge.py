"""merge_attention on arrays that are not PyTorch's."""

from typing import Any

from fusedops import _C
from fusedops._spec.dialect import at_least_fp32, promoted
from fusedops._spec.merge import Parts

from .dlpack import DIALECT, Call


def merge_attention(parts: Parts) -> tuple[Any, Any]:
    given_output, given_lse = parts.outs.values() or (None, None)
    with Call(*next(iter(parts.outputs.items())), given_output) as call:
        outputs = [call.floats(name, each) for name, each in parts.outputs.items()]
        lses = [call.floats(name, each) for name, each in parts.lses.items()]
        shape, dtype = parts.merged_shape(outputs, lses), promoted(outputs, DIALECT)
        output = call.result("out[0]", given_output, shape, dtype)
        lse = call.result("out[1]", given_lse, shape[:-1], at_least_fp32(dtype, DIALECT))
        _C.merge_attention(
            call.allocator,
            call.stream,
            parts.dim,
            parts.base,
            tuple(each.capsule for each in outputs),
            tuple(each.capsule for each in lses),
            output.capsule,
            lse.capsule,
        )
    return output.array, lse.array
