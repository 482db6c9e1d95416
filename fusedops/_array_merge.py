"""merge_attention on arrays that are not PyTorch's."""

from typing import Any

from . import _C
from ._dlpack import Call, promoted
from ._merge_arguments import Parts


def merge_attention(parts: Parts, out: Any) -> tuple[Any, Any]:
    given_output, given_lse = out or (None, None)
    call = Call(*next(iter(parts.outputs.items())), given_output)
    outputs = [call.floats(name, each) for name, each in parts.outputs.items()]
    lses = [call.floats(name, each) for name, each in parts.lses.items()]
    shape, dtype = parts.merged_shape(outputs, lses), promoted(outputs)
    capsules = [tuple(each.capsule for each in views) for views in (outputs, lses)]
    lse_dtype = "float64" if dtype == "float64" else "float32"
    with (
        call.result("out[0]", given_output, shape, dtype) as (output, output_capsule),
        call.result("out[1]", given_lse, shape[:-1], lse_dtype) as (lse, lse_capsule),
    ):
        _C.merge_attention(
            call.allocator,
            call.stream,
            parts.dim,
            parts.base,
            capsules[0],
            capsules[1],
            output_capsule,
            lse_capsule,
        )
    return output, lse
