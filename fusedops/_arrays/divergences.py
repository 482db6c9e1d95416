"""divergence and linear_divergence, for arrays that are not PyTorch's."""

from typing import Any

from fusedops._spec import token_shapes
from fusedops._spec.linear import TEACHER, Model
from fusedops._spec.soft import Soft, check_logits, check_models
from fusedops._spec.tokens import FORMS, Results, detail_fields

from . import soft as kernels
from .dlpack import DIALECT, Call, View
from .heads import checked_model
from .tokens import arrays_of


def _with_mask(call: Call, soft: Soft) -> Soft:
    return (
        soft
        if soft.token_mask is None
        else soft._replace(token_mask=call.view("mask", soft.token_mask))
    )


def _loss(call: Call, soft: Soft, student: View, teacher: View, dtype: Any, out: Any) -> View:
    default = "float64" if "float64" in (student.dtype, teacher.dtype) else "float32"
    shape = () if FORMS[soft.form].is_reduced else student.shape[:-1]
    wanted = default if dtype is None else call.dtype_name(dtype)
    return call.result("out", out, shape, wanted, dtype is not None)


def divergence(logits: Any, soft: Soft, dtype: Any, out: Any) -> Results:
    with Call("logits", logits, out) as call:
        student, teacher = call.floats("logits", logits), call.floats("teacher_logits", soft.target)
        soft = _with_mask(call, soft._replace(target=teacher))
        check_logits(student, teacher, soft.token_mask, DIALECT)
        loss = _loss(call, soft, student, teacher, dtype, out)
        kernels.on_logits(call, student, len(student.shape) - 1, soft, loss)
    return Results(loss.array)


def linear_divergence(
    student: Model, teacher: Model, limit: int, soft: Soft, dtype: Any, out: Any
) -> Results:
    with Call("input", student.input, out) as call:
        call.use_library_of(out)
        student, teacher = checked_model(call, student), checked_model(call, teacher, TEACHER)
        soft = _with_mask(call, soft)
        check_models(student, teacher, soft.token_mask, DIALECT)
        loss, shape = (
            _loss(call, soft, student.input, teacher.input, dtype, out),
            student.input.shape,
        )
        dtypes = [student.input.dtype, teacher.input.dtype, loss.dtype]
        working = (
            "float64" if token_shapes.works_in_fp64(len(shape), dtypes, DIALECT) else "float32"
        )
        details = {
            field: call.view_own(
                field, call.empty(shape[:-1], "int64" if field == "argmax" else working)
            )
            for field in detail_fields(soft)
        }
        results = Results(loss, **details)
        kernels.on_head(call, student, teacher, limit, soft, results)
    return arrays_of(results)
