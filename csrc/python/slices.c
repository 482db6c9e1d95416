// The slice operators for Python. Each takes (allocator, stream, ...): see fusedops/_C.pyi.
#include "ops/slices/slices.h"

#include "ops/slices/sums.h"
#include "python/reader.h"

static fo_multiplier take_multiplier(reader* r, const char* name) {
  fo_multiplier multiplier = {take_optional(r, name), 1};
  multiplier.number = take_number(r);
  return multiplier;
}

static uint64_t take_dims(reader* r) {
  if (r->failed) return 0;
  PyObject* dims = r->args[r->next++];
  uint64_t bits = 0;
  const Py_ssize_t count = PySequence_Size(dims);
  for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); ++i) {
    PyObject* item = PySequence_GetItem(dims, i);
    const long dim = item ? PyLong_AsLong(item) : -1;
    Py_XDECREF(item);
    if (dim >= 0 && dim < FO_MAX_DIMS) {
      bits |= (uint64_t)1 << dim;
    } else if (!PyErr_Occurred()) {
      PyErr_Format(PyExc_IndexError, "dim is %ld: expected 0 to %d", dim, FO_MAX_DIMS - 1);
    }
  }
  r->failed = PyErr_Occurred() != NULL;
  return bits;
}

// The operator's traits say which arguments it has.
static PyObject* call_operator(const fo_slice_operator* op, PyObject* const* args,
                               Py_ssize_t count) {
  reader r;
  start_reading(&r, args, count,
                6 +
                    (op->from_result ? 0
                     : op->weighs    ? 1
                                     : 3) +
                    op->has_stats + (op->is_gradient ? 3 : 0));
  fo_slice_call call = {.scale.number = 1, .factor.number = 1};
  call.input = take_tensor(&r, op->from_result ? "result" : "input");
  if (op->weighs) {
    call.weights = take_tensor(&r, "weights");
  } else if (!op->from_result) {
    call.scale = take_multiplier(&r, "scale");
    call.bias = take_optional(&r, "bias");
  }
  if (!op->weighs) call.mask = take_optional(&r, "mask");
  call.reduced = take_dims(&r);
  if (op->has_stats) call.stats = take_optional(&r, "stats");
  if (op->weighs) call.signs = take_optional(&r, "signs");
  if (op->is_gradient) {
    call.upstream = take_tensor(&r, "upstream");
    call.factor = take_multiplier(&r, "factor");
  }
  call.result = take_tensor(&r, op->is_gradient ? "gradient" : "out");
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  return finish(&h, fo_run_slice_operator(op, &call, &h.host, &h.error));
}

#define BIND(name, ...)                                 \
  FO_FASTCALL(fo_py_##name) {                           \
    (void)module;                                       \
    return call_operator(&fo_##name##_op, args, count); \
  }
FO_SLICE_OPERATORS(BIND)

// The arguments from the scale on, which are the same for every operator.
static PyObject* call_sums(reader* r, fo_sums_call* call) {
  call->scale = take_multiplier(r, "scale");
  if (call->kind == FO_LOGSUMEXP_TERMS) call->bias = take_optional(r, "bias");
  call->mask = take_optional(r, "mask");
  call->reduced = take_dims(r);
  call->stats = take_tensor(r, "stats");
  call->upstream = take_tensor(r, "upstream");
  call->to_input = take_optional(r, "input's gradient");
  call->to_scale = take_optional(r, "scale's gradient");
  call->to_bias = take_optional(r, "bias's gradient");
  fo_py_host h;
  if (!open_host(r, &h)) return NULL;
  return finish(&h, fo_sum_gradients(call, &h.host, &h.error));
}

FO_FASTCALL(fo_py_logsumexp_backward_sums) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 13);
  fo_sums_call call = {.kind = FO_LOGSUMEXP_TERMS};
  call.source = call.input = take_tensor(&r, "input");
  return call_sums(&r, &call);
}

FO_FASTCALL(fo_py_softmax_backward_sums) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 14);
  fo_sums_call call = {.source = take_tensor(&r, "result")};
  call.kind = take_flag(&r) ? FO_LOG_SOFTMAX_TERMS : FO_SOFTMAX_TERMS;
  call.input = take_optional(&r, "input");
  return call_sums(&r, &call);
}
