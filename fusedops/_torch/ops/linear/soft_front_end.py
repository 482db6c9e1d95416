"""The front end of linear_divergence, and of linear_cross_entropy against probabilities."""

from typing import Any

import torch

from fusedops._spec.linear import STUDENT, TEACHER, Model, Teacher
from fusedops._spec.soft import Soft, against_probabilities, check_models
from fusedops._spec.tokens import FORMS, Results, details_of
from fusedops._torch.base import private, tensors
from fusedops._torch.logits import soft as shared

from . import flops
from .front_end import Linear, Request, checked_linear
from .loop import Head
from .operators import Wanted
from .soft_operators import Forward, forward


def _forms_gradients(soft: Soft, products: torch.dtype) -> bool:
    # fp16 would need a bound on the class weights, and an exported program may never run backward.
    is_bounded = products != torch.float16 or soft.weight is None
    is_whole = FORMS[soft.form].is_reduced and not shared.is_trained(soft.target)
    return is_bounded and is_whole and not private.is_exporting()


def _run(student: Linear, teacher: Teacher, limit: int, soft: Soft, dtype: torch.dtype) -> Any:
    input, weight, bias, products = student
    head = Head(input, weight, bias, None, products, limit)
    floats = input, weight, bias, teacher.input, teacher.weight, teacher.bias
    if not shared.has_kernel(floats, soft, weight.shape[0], dtype):
        return forward.composed(Forward(head, teacher, soft, dtype, Wanted(), False))
    flops.join_counters()

    def results(soft: Soft, dtype: torch.dtype) -> Results:
        forms = _forms_gradients(soft, products)
        *wanted, of_scale = [
            forms and shared.is_trained(each) for each in (input, weight, bias, soft.scale)
        ]
        outputs = forward(Forward(head, teacher, soft, dtype, Wanted(*wanted), of_scale))
        return Results(outputs.picked, **details_of(outputs, soft))

    return shared.results_of(results, soft, -1, dtype)


def cross_entropy(request: Request) -> Any:
    linear, tokens, dtype, limit, _ = request
    nobody = Teacher(None, None, None, linear.product_dtype)
    return _run(linear, nobody, limit, against_probabilities(tokens), dtype)


def divergence(student: Model, teacher: Model, limit: int, soft: Soft, dtype: Any, out: Any) -> Any:
    own = checked_linear(*student)
    tensors.check_tensor(TEACHER.input, teacher.input, STUDENT.input, student.input)
    *operands, products = checked_linear(*teacher, TEACHER)
    if soft.token_mask is not None:
        tensors.check_tensor("mask", soft.token_mask, STUDENT.input, student.input)
    for name, each in zip((*STUDENT, *TEACHER), (*student, *teacher), strict=True):
        if tensors.is_dtensor(each):
            raise NotImplementedError(
                f"{name} is a DTensor: expected a whole one, from full_tensor()"
            )
    check_models(student, teacher, soft.token_mask, tensors.DIALECT)
    inputs = {STUDENT.input: student.input, TEACHER.input: teacher.input}
    constants = [None if each is None else each.detach() for each in operands]
    frozen = Teacher(constants[0], constants[1], constants[2], products)
    return _run(own, frozen, limit, soft, shared.divergence_dtype(inputs, dtype, out))
