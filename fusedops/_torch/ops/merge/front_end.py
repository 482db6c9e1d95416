"""The front end of merge_attention for tensors."""

from typing import Any

import torch

from fusedops import _C
from fusedops._spec.merge import Parts
from fusedops._torch.base import outs, tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import workspace

from .operators import forward as merge_operator


def merge_attention(parts: Parts, out: Any) -> Any:
    outputs, lses = tuple(parts.outputs.values()), tuple(parts.lses.values())
    first, operands = outputs[0], [*outputs, *lses]
    named = {**parts.outputs, **parts.lses}
    if out is not None:
        named_outs = {"out[0]": out[0], "out[1]": out[1]}
        named.update(named_outs)
    for name, each in named.items():
        tensors.check_tensor(name, each, "outputs", first)
    shape = parts.merged_shape(outputs, lses)
    dtype = tensors.promoted_dtype(outputs) or torch.get_default_dtype()
    has_kernel = tensors.has_kernel(list(named.values()))
    run = merge_operator if has_kernel else merge_operator.composed
    if tensors.is_dtensor(*operands):
        run = tensors.on_dtensors().merge_attention
    if out is None:
        return run(parts.dim, parts.base, tensors.autocast_dtype(dtype, first), *operands)

    output, lse = out
    if not (output.is_complex() or (output.is_floating_point() and not dtype.is_complex)):
        raise RuntimeError(f"out[0] has dtype {output.dtype}: expected one that can hold {dtype}")
    if lse.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"out[1] has dtype {lse.dtype}: expected {working_dtype(dtype)}")
    outs.prepare([("out[0]", output, shape), ("out[1]", lse, shape[:-1])], operands)
    if has_kernel and outs.can_write_directly(out, operands):
        _C.merge_attention(workspace, None, parts.dim, parts.base, outputs, lses, output, lse)
        torch.autograd.graph.increment_version(out)
        return output, lse
    wide = dtype == torch.float64 or lse.dtype == torch.float64
    results = run(parts.dim, parts.base, torch.float64 if wide else output.dtype, *operands)
    return tuple(outs.copied(named_outs, results))
