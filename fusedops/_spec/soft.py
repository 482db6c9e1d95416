"""The record and options of the losses against soft targets: probabilities, or a teacher."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedops import _C

from . import arguments, tokens
from .arguments import Shape
from .dialect import Dialect
from .linear import STUDENT, TEACHER, Model, check_head
from .slices import check_mask
from .tokens import Tokens


class Soft(NamedTuple):
    """All that a loss takes beside the logits. C reads it by name."""

    form: int
    has_teacher: bool
    target: Any = None  # probabilities, or a teacher's logits unless a head makes them
    weight: Any = None
    class_mask: Any = None
    class_count: Any = None  # that the class mask keeps for each token, with smoothing
    scale: Any = None
    token_weight: Any = None
    token_mask: Any = None
    scale_number: float = 1.0
    softcap: float = 0.0  # for none
    smoothing: float = 0.0
    z_loss: float = 0.0
    beta: float = 0.0
    temperature: float = 1.0
    teacher_scale: float = 1.0
    teacher_softcap: float = 0.0
    details: int = 0
    unrounded: bool = True
    skip_masked: bool = False


ARRAYS = "target", "weight", "class_mask", "class_count", "scale", "token_weight", "token_mask"


def arrays_of(soft: Soft) -> list[Any]:
    return [getattr(soft, name) for name in ARRAYS]


def with_arrays(soft: Soft, arrays: Sequence[Any]) -> Soft:
    return soft._replace(**dict(zip(ARRAYS, arrays, strict=True)))


def against_probabilities(given: Tokens) -> Soft:
    return Soft(
        given.form,
        False,
        given.indices,
        given.weight,
        given.mask,
        scale=given.scale,
        token_weight=given.token_weight,
        scale_number=given.scale_number,
        softcap=given.softcap,
        smoothing=given.smoothing,
        z_loss=given.z_loss,
        details=given.details,
        unrounded=given.unrounded,
    )


def as_tokens(soft: Soft, flags: Any = None) -> Tokens:
    """The student's options, for the steps that it shares with an index. A flag of 0 is ignored."""
    return Tokens(
        flags,
        soft.weight,
        soft.scale,
        soft.token_weight,
        soft.class_mask,
        soft.scale_number,
        soft.softcap,
        soft.form,
        0,
        soft.smoothing,
        soft.z_loss,
        details=soft.details,
        unrounded=soft.unrounded,
    )


def needs_class_count(soft: Soft) -> bool:
    return soft.class_mask is not None and soft.smoothing != 0


def stats_fields(soft: Soft) -> int:
    return _C.STATS_OF_TEACHER if soft.has_teacher else _C.STATS_OF_PROBABILITIES


def for_divergence(beta: Any, temperature: Any, mask: Any, reduction: Any) -> Soft:
    mixing = arguments.number("beta", beta)
    if not 0 <= mixing <= 1:
        raise ValueError(f"beta is {mixing}: expected 0 to 1")
    heat = tokens.finite("temperature", temperature)
    if heat <= 0:
        raise ValueError(f"temperature is {heat}: expected a positive number")
    return Soft(tokens.form_of(reduction), True, token_mask=mask, beta=mixing, temperature=heat)


def with_head_options(
    soft: Soft, scales: tuple[Any, Any], softcaps: tuple[Any, Any], details: Any, skip_masked: Any
) -> Soft:
    """The pairs have the student's first."""
    arguments.check_flag("skip_masked", skip_masked)
    scale, teacher_scale = [1.0 if each is None else each for each in scales]
    return soft._replace(
        scale_number=tokens.finite("scale", scale),
        softcap=tokens.cap_of(softcaps[0]),
        teacher_scale=tokens.finite("teacher_scale", teacher_scale),
        teacher_softcap=tokens.cap_of(softcaps[1], "teacher_softcap"),
        details=tokens.detail_bits(details, is_loss=True),
        skip_masked=skip_masked,
    )


def check_range(soft: Soft, in_fp64: bool) -> None:
    tokens.check_range(soft, in_fp64)
    tokens.check_invertible("temperature", soft.temperature, in_fp64)
    tokens.check_invertible("teacher_softcap", soft.teacher_softcap, in_fp64)
    tokens.check_factor("teacher_scale", soft.teacher_scale, in_fp64)


def _check_classes(counts: dict[str, int], before_slice: str) -> None:
    (student, own), (teacher, other) = counts.items()
    if own != other:
        padded = teacher if other > own else student
        raise RuntimeError(
            f"{teacher} has {other} classes and {student} has {own}: expected as many, so slice "
            f"off any padding, as in {padded}[{before_slice}:{min(own, other)}]"
        )


def _check_token_mask(mask: Any, shape: Shape, dialect: Dialect) -> None:
    if mask is not None:
        check_mask(mask, dialect)
        arguments.check_shape("mask", mask.shape, shape)


def check_logits(logits: Any, teacher_logits: Any, mask: Any, dialect: Dialect) -> None:
    """Here and below, an operand is anything with a shape and a dtype."""
    for name, each in (("logits", logits), ("teacher_logits", teacher_logits)):
        if len(each.shape) == 0:
            raise RuntimeError(f"{name} has no dims: expected (..., classes)")
    shape = tuple(logits.shape)
    _check_classes({"logits": shape[-1], "teacher_logits": teacher_logits.shape[-1]}, "..., ")
    arguments.check_shape("teacher_logits", teacher_logits.shape, shape)
    _check_token_mask(mask, shape[:-1], dialect)


def check_models(student: Model, teacher: Model, mask: Any, dialect: Dialect) -> None:
    for (input, weight, bias), names in ((student, STUDENT), (teacher, TEACHER)):
        check_head(input.shape, weight.shape, None if bias is None else bias.shape, names)
    counts = {STUDENT.weight: student.weight.shape[0], TEACHER.weight: teacher.weight.shape[0]}
    _check_classes(counts, "")
    shape = tuple(student.input.shape[:-1])
    arguments.check_shape(TEACHER.input, teacher.input.shape, (*shape, teacher.input.shape[-1]))
    _check_token_mask(mask, shape, dialect)
