"""Runs the losses against soft targets on arrays that are not PyTorch's. A Soft has views here."""

from fusedops import _C
from fusedops._spec.arguments import without
from fusedops._spec.linear import Model, Teacher
from fusedops._spec.soft import Soft, arrays_of, as_tokens, needs_class_count, with_arrays
from fusedops._spec.tokens import Classes, Results

from .dlpack import Call, View, capsule
from .heads import loop_of, product_dtype


def _exported(soft: Soft) -> Soft:
    return with_arrays(soft, [capsule(each) for each in arrays_of(soft)])


def on_logits(call: Call, logits: View, dim: int, soft: Soft, loss: View) -> None:
    if needs_class_count(soft):
        library = call.use_library_of(loss.array, "the mask's counts")
        mask = library.broadcast_to(call.adopted("mask", soft.class_mask.array), logits.shape)
        counts = library.asarray(mask.sum(dim, dtype="float32")).reshape(without(logits.shape, dim))
        soft = soft._replace(class_count=call.view_own("class_count", counts))
    _C.soft_loss(
        call.allocator, call.stream, logits.capsule, dim, _exported(soft), loss.capsule, None, None
    )


def on_head(
    call: Call, student: Model, teacher: Model | None, limit: int, soft: Soft, results: Results
) -> None:
    """C takes evenly spaced values for the tokens, so the loss may go by way of a copy."""
    library, shape, mask = call.use_library_of(None), student.input.shape[:-1], soft.token_mask

    if soft.token_weight is not None:
        soft = soft._replace(
            token_weight=call.view_own("token_weight", soft.token_weight.array.copy())
        )
    flags = call.view_own("mask", call.empty(shape, "int32"))
    flags.array[...] = 1 if mask is None else call.adopted("mask", mask.array)
    soft = _exported(soft)
    loss = call.view_own("out", call.empty(results.picked.shape, results.picked.dtype))
    written = Results(*map(capsule, results._replace(picked=loss, stats=None)))
    loop = loop_of(call, student, limit, soft.unrounded, loss)
    other = teacher and Teacher._make(
        [*map(capsule, teacher), product_dtype(call, teacher.input, True)]
    )
    classes = Classes(0, student.weight.shape[0], soft.weight)
    given = call.stream, student.input.capsule, as_tokens(soft, flags.capsule), classes, written
    size, _, is_fused, _ = _C.linear_soft_workspace(None, *given, loop, soft, other, None)
    if mask is not None and not is_fused and (soft.skip_masked or not call.on_cuda):
        loop = loop._replace(rows=call.view_own("rows", library.flatnonzero(flags.array)).capsule)
        size, *_ = _C.linear_soft_workspace(None, *given, loop, soft, other, None)
    workspace = call.view_own("workspace", call.empty((size,), "uint8"))
    _C.linear_soft(call.allocator, *given, loop, soft, other, None, workspace.capsule)
    call.adopted("out", results.picked.array)[...] = loss.array
