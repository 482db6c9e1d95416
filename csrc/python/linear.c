// The linear forms for Python: see fusedops/_C.pyi.
#include "python/linear.h"

#include "ops/linear/soft/soft.h"
#include "python/soft.h"
#include "python/tokens.h"

static const char* const FLOAT_NAMES[] = {
    [FO_F16] = "float16", [FO_BF16] = "bfloat16", [FO_F32] = "float32", [FO_F64] = "float64"};

static PyObject* watcher;  // of the products, in tests

// The objects are borrowed from the arguments.
typedef struct {
  fo_py_callbacks callbacks;
  fo_linear_call call;
  PyObject* arrays[MOST_VIEWS];  // of the reader's views that a callback's matrix may lie in
  reader r;
} binding;

static PyObject* described(const fo_py_callbacks* b, fo_matrix m) {
  if (!m.owner) Py_RETURN_NONE;
  return Py_BuildValue("OKs(LL)(LL)", b->arrays[m.owner - b->views],
                       (unsigned long long)(uintptr_t)m.data, FLOAT_NAMES[m.dtype],
                       (long long)m.rows, (long long)m.columns, (long long)m.row_step,
                       (long long)m.column_step);
}

static bool returned(PyObject* result) {
  Py_XDECREF(result);
  return result != NULL;
}

static bool may_continue(const fo_linear_callbacks* self) {
  (void)self;
  return PyErr_CheckSignals() == 0;
}

static bool multiply(const fo_linear_callbacks* self, const fo_product_job* job) {
  const fo_py_callbacks* b = (const fo_py_callbacks*)self;
  return returned(PyObject_CallFunction(
      b->multiply, "NNNNOn", described(b, job->left), described(b, job->right),
      described(b, job->bias), described(b, job->result), job->accumulates ? Py_True : Py_False,
      (Py_ssize_t)job->workspace_bytes));
}

static bool gather(const fo_linear_callbacks* self, fo_matrix own, fo_matrix all) {
  const fo_py_callbacks* b = (const fo_py_callbacks*)self;
  return returned(PyObject_CallFunction(b->gather, "NN", described(b, own), described(b, all)));
}

static bool sum(const fo_linear_callbacks* self, fo_matrix values) {
  const fo_py_callbacks* b = (const fo_py_callbacks*)self;
  return returned(PyObject_CallFunction(b->sum, "(N)", described(b, values)));
}

static bool watch(const fo_linear_callbacks* self, const fo_product_job* job) {
  (void)self;
  return !watcher || returned(PyObject_CallFunction(watcher, "((LL))", (long long)job->left.rows,
                                                    (long long)job->left.columns));
}

fo_py_callbacks fo_callbacks_over(const fo_tensor* views, PyObject* const* arrays) {
  return (fo_py_callbacks){
      .table = {may_continue, multiply, gather, sum, watch}, .views = views, .arrays = arrays};
}

static const fo_tensor* as_owner(binding* b, PyObject* value, const char* name, bool is_optional) {
  b->arrays[b->r.viewed] = value;
  return (is_optional ? as_optional : as_tensor)(&b->r, value, name);
}

static fo_dtype as_float_dtype(reader* r, PyObject* name) {
  const int count = sizeof FLOAT_NAMES / sizeof *FLOAT_NAMES;
  for (int dtype = 0; !r->failed && PyUnicode_Check(name) && dtype < count; ++dtype) {
    if (FLOAT_NAMES[dtype] && PyUnicode_CompareWithASCIIString(name, FLOAT_NAMES[dtype]) == 0)
      return (fo_dtype)dtype;
  }
  return FO_OTHER_DTYPE;
}

static void read_gradients(binding* b, PyObject* gradients) {
  reader* r = &b->r;
  fo_linear_call* call = &b->call;
  call->of_input = as_owner(b, FIELD(r, gradients, input), "input's gradient", true);
  call->of_weight = as_owner(b, FIELD(r, gradients, weight), "linear_weight's gradient", true);
  call->of_bias = as_optional(r, FIELD(r, gradients, bias), "linear_bias's gradient");
  call->of_scale = as_owner(b, FIELD(r, gradients, scale), "scale's gradient", true);
  call->unit = as_optional(r, FIELD(r, gradients, unit), "unit");
}

static void read_ranks(binding* b, PyObject* ranks) {
  if (ranks == Py_None) return;
  reader* r = &b->r;
  b->call.ranks = as_integer(r, FIELD(r, ranks, size));
  b->call.block_tokens = as_integer(r, FIELD(r, ranks, block_tokens));
  b->call.block_ends = as_optional(r, FIELD(r, ranks, block_ends), "block_ends");
  b->callbacks.gather = FIELD(r, ranks, gather);
  b->callbacks.sum = FIELD(r, ranks, sum);
}

// (allocator, stream, input, tokens, vocabulary, results, call), and `more` arguments to come.
static void read_call(binding* b, PyObject* const* args, Py_ssize_t count, int more) {
  reader* r = &b->r;
  fo_linear_call* call = &b->call;
  b->callbacks = fo_callbacks_over(r->views, b->arrays);
  *call = (fo_linear_call){.callbacks = &b->callbacks.table};
  start_reading(r, args, count, 7 + more);
  call->input = as_owner(b, take(r), "input", false);
  fo_take_token_records(r, &call->tokens);
  PyObject* record = take(r);
  call->weight = as_owner(b, FIELD(r, record, weight), "linear_weight", false);
  call->bias = as_owner(b, FIELD(r, record, bias), "linear_bias", true);
  call->rows = as_optional(r, FIELD(r, record, rows), "rows");
  call->dtype = as_float_dtype(r, FIELD(r, record, dtype));
  call->limit = as_integer(r, FIELD(r, record, limit));
  call->is_backward = FIELD(r, record, is_backward) == Py_True;
  call->tf32 = FIELD(r, record, tf32) == Py_True;
  call->unrounded = FIELD(r, record, unrounded) == Py_True;
  call->takes_any_weight = FIELD(r, record, takes_any_weight) == Py_True;
  call->kept = as_optional(r, FIELD(r, record, kept), "kept");
  b->callbacks.multiply = FIELD(r, record, multiply);
  read_gradients(b, FIELD(r, record, gradients));
  read_ranks(b, FIELD(r, record, ranks));
}

static PyObject* described_needs(const fo_linear_needs* needs) {
  return Py_BuildValue("LLNL", (long long)needs->bytes, (long long)needs->least_limit,
                       PyBool_FromLong(needs->is_fused), (long long)needs->kept_bytes);
}

FO_FASTCALL(fo_py_linear_workspace) {
  (void)module;
  binding b;
  read_call(&b, args, count, 0);
  fo_py_host h;
  fo_linear_needs needs;
  if (!open_host(&b.r, &h) ||
      !fo_close_host(&h, fo_linear_workspace(&b.call, &needs, &h.host, &h.error))) {
    return NULL;
  }
  return described_needs(&needs);
}

FO_FASTCALL(fo_py_has_fused_head) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 6);
  fo_linear_call call = {.weight = take_tensor(&r, "linear_weight")};
  call.dtype = as_float_dtype(&r, take(&r));
  call.limit = take_integer(&r);
  const int64_t tokens = take_integer(&r);
  fo_py_host h;
  bool is_fused = false;
  if (!open_host(&r, &h) ||
      !fo_close_host(&h, fo_has_fused_head(&call, tokens, &is_fused, &h.host, &h.error))) {
    return NULL;
  }
  return PyBool_FromLong(is_fused);
}

FO_FASTCALL(fo_py_linear) {
  (void)module;
  binding b;
  read_call(&b, args, count, 1);
  const fo_tensor* workspace = as_owner(&b, take(&b.r), "workspace", false);
  fo_py_host h;
  if (!open_host(&b.r, &h)) return NULL;
  return finish(&h, fo_linear_run(&b.call, workspace, &h.host, &h.error));
}

// As read_call, and then (soft, teacher, the probabilities' gradient).
static fo_soft_linear_call read_soft_call(binding* b, PyObject* const* args, Py_ssize_t count,
                                          int more) {
  reader* r = &b->r;
  read_call(b, args, count, 3 + more);
  PyObject* soft = take(r);
  PyObject* teacher = take(r);
  fo_soft_linear_call call = {.student = b->call, .options = fo_read_soft_options(r, soft)};
  call.is_masked = FIELD(r, soft, token_mask) != Py_None;
  call.probabilities = as_optional(r, FIELD(r, soft, target), "target");
  call.of_probabilities = take_optional(r, "target's gradient");
  if (!call.options.has_teacher) return call;
  call.teacher_input = as_owner(b, FIELD(r, teacher, input), "teacher_input", false);
  call.teacher_weight = as_owner(b, FIELD(r, teacher, weight), "teacher_weight", false);
  call.teacher_bias = as_owner(b, FIELD(r, teacher, bias), "teacher_bias", true);
  call.teacher_dtype = as_float_dtype(r, FIELD(r, teacher, dtype));
  return call;
}

FO_FASTCALL(fo_py_linear_soft_workspace) {
  (void)module;
  binding b;
  const fo_soft_linear_call call = read_soft_call(&b, args, count, 0);
  fo_py_host h;
  fo_linear_needs needs;
  const bool is_known =
      open_host(&b.r, &h) &&
      fo_close_host(&h, fo_soft_linear_workspace(&call, &needs, &h.host, &h.error));
  return is_known ? described_needs(&needs) : NULL;
}

FO_FASTCALL(fo_py_linear_soft) {
  (void)module;
  binding b;
  const fo_soft_linear_call call = read_soft_call(&b, args, count, 1);
  const fo_tensor* workspace = as_owner(&b, take(&b.r), "workspace", false);
  fo_py_host h;
  if (!open_host(&b.r, &h)) return NULL;
  return finish(&h, fo_soft_linear_run(&call, workspace, &h.host, &h.error));
}

FO_FASTCALL(fo_py_linear_rescale) {
  (void)module;
  reader r;
  start_reading(&r, args, count, 5);
  const fo_tensor* gradient = take_tensor(&r, "gradient");
  const fo_tensor* factor = take_tensor(&r, "factor");
  const fo_tensor* result = take_tensor(&r, "result");
  fo_py_host h;
  if (!open_host(&r, &h)) return NULL;
  return finish(&h, fo_linear_rescale(gradient, factor, result, &h.host, &h.error));
}

static PyObject* chunk_ends(const fo_chunk_plan* plan) {
  PyObject* ends = PyList_New(plan->count);
  for (int64_t i = 0, end = 0; ends && i < plan->count; ++i) {
    end = fo_chunk_end(plan, end);
    PyObject* number = PyLong_FromLongLong(end);
    if (!number || PyList_SetItem(ends, i, number) != 0) Py_CLEAR(ends);
  }
  return ends;
}

PyObject* fo_py_plan_chunks(PyObject* module, PyObject* args, PyObject* keywords) {
  (void)module;
  static char* names[] = {"tokens",
                          "classes",
                          "hidden",
                          "itemsize",
                          "limit",
                          "keeps_logits",
                          "stages_input_gradient",
                          "block_tokens",
                          "widens_logits",
                          NULL};
  Py_ssize_t tokens = 0, classes = 0, hidden = 0, limit = 0, block_tokens = 0;
  int itemsize = 0, keeps = 0, stages = 0, widens = 0;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "nnnin|$ppnp", names, &tokens, &classes, &hidden,
                                   &itemsize, &limit, &keeps, &stages, &block_tokens, &widens)) {
    return NULL;
  }
  if ((tokens | classes | hidden) < 0 || (itemsize != 2 && itemsize != 4 && itemsize != 8)) {
    return PyErr_Format(PyExc_ValueError, "a size is negative, or itemsize is not 2, 4 or 8");
  }
  const fo_blocks blocks = {block_tokens, tokens, NULL};
  const fo_chunk_job job = {tokens, classes, hidden, itemsize,
                            keeps,  stages,  limit,  block_tokens > 0 ? &blocks : NULL,
                            widens, 0};
  const fo_chunk_plan plan = fo_plan_chunks(&job);
  return Py_BuildValue("{sL,sL,sL,sN,sO}", "bytes_a_token", (long long)plan.bytes_a_token,
                       "product_bytes", (long long)plan.product_bytes, "size", (long long)plan.size,
                       "ends", chunk_ends(&plan), "holds_blocks", plan.blocks ? Py_True : Py_False);
}

PyObject* fo_py_watch_products(PyObject* module, PyObject* callback) {
  (void)module;
  Py_CLEAR(watcher);
  if (callback != Py_None) watcher = Py_NewRef(callback);
  Py_RETURN_NONE;
}
