"""The front end of merge_attention for tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.merge import Parts
from fusedops._torch.base import outs, tensors
from fusedops._torch.base.composed import working_dtype
from fusedops._torch.base.hooks import KERNEL_DTYPES, workspace

from .operators import Forward, forward, halves


def natural_dtype(outputs: Sequence[Tensor]) -> torch.dtype:
    return tensors.promoted_dtype(outputs) or torch.get_default_dtype()


def checked(
    parts: Parts,
) -> Forward:
    """With outs, the call's dtype is wide enough to be copied into both."""
    outputs, lses = list(parts.outputs.values()), list(parts.lses.values())
    first, operands = outputs[0], [*outputs, *lses]
    for named in (parts.outputs, parts.lses, parts.outs):
        for name in named:
            tensors.check_tensor(name, named[name], "outputs", first)
    shape, dtype = parts.merged_shape(outputs, lses), natural_dtype(outputs)
    if not parts.outs:
        return Forward(parts.dim, parts.base, tensors.autocast_dtype(dtype, first), operands)

    output, lse = parts.outs.values()
    if not (output.is_complex() or (output.is_floating_point() and not dtype.is_complex)):
        raise RuntimeError(f"out[0] has dtype {output.dtype}: expected one that can hold {dtype}")
    if lse.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"out[1] has dtype {lse.dtype}: expected {working_dtype(dtype)}")
    outs.prepare([("out[0]", output, shape), ("out[1]", lse, shape[:-1])], operands)
    is_wide = dtype == torch.float64 or lse.dtype == torch.float64
    return Forward(parts.dim, parts.base, torch.float64 if is_wide else output.dtype, operands)


def wrote_directly(call: Forward, out: Sequence[Tensor]) -> bool:
    if not (tensors.has_kernel([*call.parts, *out]) and outs.can_write_directly(out, call.parts)):
        return False
    output, lse = out
    _C.merge_attention(workspace, None, call.dim, call.base, *halves(call.parts), output, lse)
    torch.autograd.graph.increment_version(out)
    return True


def run(call: Forward) -> Any:
    has_kernel = call.dtype in KERNEL_DTYPES and tensors.has_kernel(call.parts)
    return forward(call) if has_kernel else forward.composed(call)
