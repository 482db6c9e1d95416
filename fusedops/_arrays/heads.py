"""A model's head as NumPy or CuPy arrays, and the products that C's loop leaves to NumPy."""

from types import SimpleNamespace
from typing import Any

from fusedops._spec.linear import STUDENT, Loop, Matrix, Model, Names, check_head

from .dlpack import Call, View, capsule
from .libraries import numpy_dtype


def _as_array(matrix: Matrix) -> Any:
    import numpy

    owner, address, name, shape, strides = matrix
    dtype = numpy.dtype(numpy_dtype(name))
    # As bits, since the interface has no name for bfloat16.
    interface = {"typestr": f"u{dtype.itemsize}", "data": (address, False), "version": 3}
    interface |= {"shape": shape, "strides": strides}
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def _multiply(
    left: Matrix, right: Matrix, bias: Matrix | None, into: Matrix, _: bool, spare_bytes: int
) -> None:
    """A weight that is strided or of another dtype is copied, a few classes at a time."""
    import numpy

    states, weight, logits = _as_array(left), _as_array(right).T, _as_array(into)
    if weight.dtype == logits.dtype and (weight.flags.c_contiguous or weight.flags.f_contiguous):
        numpy.matmul(states, weight.T, out=logits)
    else:
        step = spare_bytes // (weight.shape[1] * logits.itemsize) or 1
        for start in range(0, len(weight), step):
            part = slice(start, start + step)
            copied = numpy.ascontiguousarray(weight[part], logits.dtype)
            numpy.matmul(states, copied.T, out=logits[:, part])
            del copied
    if bias is not None:
        logits += _as_array(bias)


def checked_model(call: Call, given: Model, names: Names = STUDENT) -> Model:
    """With a view for each array."""
    input, weight, bias = views = [
        None if name == names.bias and each is None else call.floats(name, call.adopted(name, each))
        for name, each in zip(names, given, strict=True)
    ]
    assert input is not None and weight is not None
    check_head(input.shape, weight.shape, None if bias is None else bias.shape, names)
    for name, view in zip(names, views, strict=True):
        if view is not None and view.dtype != input.dtype:
            raise RuntimeError(
                f"{name} has dtype {view.dtype}: expected {input.dtype}, as {names.input}"
            )
    return Model(input, weight, bias)


def product_dtype(call: Call, states: View, unrounded: bool) -> str:
    """NumPy has no product in bfloat16, nor one that widens."""
    is_widened = states.dtype == "bfloat16" or (states.dtype == "float16" and unrounded)
    return "float32" if is_widened and not call.on_cuda else states.dtype


def loop_of(call: Call, model: Model, limit: int, unrounded: bool, result: View) -> Loop:
    unrounded = unrounded or result.dtype in ("float32", "float64")
    return Loop(
        model.weight.capsule,
        capsule(model.bias),
        None,
        product_dtype(call, model.input, unrounded),
        limit,
        _multiply,
        takes_any_weight=True,
        unrounded=unrounded,
    )
