// logsumexp and softmax for Python. Each takes (allocator, stream, ...): see fusedops/_C.pyi.
#include "ops/slices/logsumexp.h"
#include "ops/slices/softmax.h"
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

static fo_scores take_scores(reader* r) {
  fo_scores scores;
  scores.input = take_tensor(r, "input");
  scores.scale = take_multiplier(r, "scale");
  scores.bias = take_optional(r, "bias");
  scores.mask = take_optional(r, "mask");
  return scores;
}

FO_FASTCALL(fo_py_logsumexp) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 10);
  const fo_scores scores = take_scores(&r);
  const uint64_t dims = take_dims(&r);
  const fo_tensor* stats = take_optional(&r, "stats");
  const fo_tensor* result = take_tensor(&r, "out");
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  return finish(&h, fo_logsumexp(&scores, dims, result, stats, &h.host, &h.error));
}

FO_FASTCALL(fo_py_logsumexp_backward) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 13);
  const fo_scores scores = take_scores(&r);
  const uint64_t dims = take_dims(&r);
  const fo_tensor* stats = take_optional(&r, "stats");
  const fo_tensor* upstream = take_tensor(&r, "upstream");
  const fo_multiplier factor = take_multiplier(&r, "factor");
  const fo_tensor* gradient = take_tensor(&r, "gradient");
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  return finish(&h, fo_logsumexp_backward(&scores, dims, upstream, stats, factor, gradient, &h.host,
                                          &h.error));
}

FO_FASTCALL(fo_py_softmax) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 10);
  const fo_scores scores = take_scores(&r);
  const uint64_t dims = take_dims(&r);
  const bool log = take_flag(&r);
  const fo_tensor* result = take_tensor(&r, "out");
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  return finish(&h, fo_softmax(&scores, dims, log, result, &h.host, &h.error));
}

FO_FASTCALL(fo_py_softmax_backward) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 10);
  const fo_tensor* result = take_tensor(&r, "result");
  const fo_tensor* mask = take_optional(&r, "mask");
  const uint64_t dims = take_dims(&r);
  const bool log = take_flag(&r);
  const fo_tensor* upstream = take_tensor(&r, "upstream");
  const fo_multiplier factor = take_multiplier(&r, "factor");
  const fo_tensor* gradient = take_tensor(&r, "gradient");
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  return finish(&h, fo_softmax_backward(result, mask, dims, log, upstream, factor, gradient,
                                        &h.host, &h.error));
}
