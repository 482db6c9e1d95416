// The slice operators' shortcuts.
#include "ops/slices/slices.h"

#include "ops/slices/sums.h"
#include "python/shortcuts/node.h"

// The operands that may get a gradient come first, here and among what is saved.
enum { INPUT, SCALE, BIAS, FLOAT_OPERANDS, MASK = FLOAT_OPERANDS, DIM, KEEPDIM, DTYPE, ARGUMENTS };
enum { WEIGHTS = INPUT + 1, WEIGHED_DIM, WEIGHED_KEEPDIM, WITH_SIGNS, WEIGHING_ARGUMENTS };
enum { STATS_OR_RESULT = MASK + 1, SAVED };
// For each of the first three, its gradient's dtype or None. Their shapes are None unless one of
// those gradients is a sum.
enum { REDUCED = FLOAT_OPERANDS, SCALE_NUMBER, SHAPES, MAPS_TO_LOGS, OPTIONS };

typedef struct {
  int ndim;
  int64_t sizes[FO_MAX_DIMS];
} shape;

// The operator checks that they do broadcast.
static void broadcast(const fo_tensor* const* operands, int count, shape* whole) {
  whole->ndim = 0;
  for (int i = 0; i < count; ++i) {
    if (operands[i] && operands[i]->ndim > whole->ndim) whole->ndim = operands[i]->ndim;
  }
  for (int d = 0; d < whole->ndim; ++d) {
    whole->sizes[d] = 1;
    for (int i = 0; i < count && whole->sizes[d] == 1; ++i) {
      const int own = operands[i] ? d - whole->ndim + operands[i]->ndim : -1;
      if (own >= 0) whole->sizes[d] = operands[i]->shape[own];
    }
  }
}

static bool has_shape(const fo_tensor* operand, const shape* whole) {
  return operand->ndim == whole->ndim &&
         memcmp(operand->shape, whole->sizes, (size_t)whole->ndim * sizeof(int64_t)) == 0;
}

static bool is_broadcast(const fo_tensor* operand, const shape* whole) {
  for (int d = 0, own = operand->ndim - whole->ndim; d < whole->ndim; ++d, ++own) {
    if (whole->sizes[d] != (own < 0 ? 1 : operand->shape[own])) return true;
  }
  return false;
}

static uint64_t with_dim(fo_shortcut* s, uint64_t dims, PyObject* object, int ndim) {
  const int64_t dim = fo_integer(s, object);
  if (!fo_take_if(s, dim >= -ndim && dim < ndim)) return 0;
  const uint64_t bit = (uint64_t)1 << (dim < 0 ? dim + ndim : dim);
  fo_take_if(s, !(dims & bit));
  return dims | bit;
}

static uint64_t read_dims(fo_shortcut* s, const fo_slice_operator* op, PyObject* object, int ndim) {
  const bool is_tuple = PyTuple_CheckExact(object);
  if (op->maps || !(is_tuple || PyList_CheckExact(object))) return with_dim(s, 0, object, ndim);
  const Py_ssize_t count = PySequence_Size(object);
  uint64_t dims = 0;
  for (Py_ssize_t i = 0; i < count; ++i)
    dims = with_dim(s, dims, (is_tuple ? PyTuple_GetItem : PyList_GetItem)(object, i), ndim);
  return count == 0 && fo_take_if(s, ndim > 0) ? UINT64_MAX >> (64 - ndim) : dims;
}

// As in PyTorch, operands with no dims have no say.
static fo_dtype promoted(fo_shortcut* s, const fo_tensor* const* floats) {
  fo_dtype dtype = FO_OTHER_DTYPE;
  for (int i = 0; i < FLOAT_OPERANDS; ++i) {
    if (!floats[i] || floats[i]->ndim == 0 || floats[i]->dtype == dtype) continue;
    dtype = dtype == FO_OTHER_DTYPE ? floats[i]->dtype : fo_working_dtype(dtype, floats[i]->dtype);
  }
  fo_take_if(s, dtype != FO_OTHER_DTYPE);
  return dtype;
}

static bool is_short(const fo_slice_call* call, const shape* whole) {
  if ((call->reduced & (call->reduced - 1)) != 0) return false;
  const int dim = __builtin_ctzll(call->reduced);
  const int own = dim - whole->ndim + call->input->ndim;
  const bool is_dense = own >= 0 && call->input->strides[own] == fo_itemsize(call->input->dtype);
  return whole->sizes[dim] <= (is_dense ? FO_LONGEST_RECOMPUTED : FO_LONGEST_RECOMPUTED_ACROSS);
}

static const fo_tensor* new_stats(fo_shortcut* s, const fo_tensor* const* floats,
                                  const fo_slice_call* call, const shape* whole, bool has_sums) {
  if (!has_sums && is_short(call, whole)) return NULL;
  fo_dtype dtype = call->result->dtype;
  for (int i = 0; i < FLOAT_OPERANDS; ++i)
    dtype = fo_working_dtype(dtype, floats[i] ? floats[i]->dtype : FO_F32);
  return fo_new_fields(s, dtype, 2, call->result->shape, call->result->ndim);
}

static const fo_tensor* new_result(fo_shortcut* s, fo_dtype dtype, const shape* whole,
                                   uint64_t reduced, bool keeps_dims) {
  shape own;
  own.ndim = 0;
  for (int d = 0; d < whole->ndim; ++d) {
    const bool is_reduced = reduced >> d & 1;
    if (keeps_dims || !is_reduced) own.sizes[own.ndim++] = is_reduced ? 1 : whole->sizes[d];
  }
  return fo_new_array(s, dtype, own.sizes, own.ndim);
}

// A node's operands end with the last one whose gradient is wanted.
static int count_places(PyObject* const* wanted) {
  return wanted[BIAS] != Py_None ? 3 : wanted[SCALE] != Py_None ? 2 : 1;
}

static PyObject* shape_object(const fo_tensor* operand) {
  PyObject* sizes = PyTuple_New(operand ? operand->ndim : 0);
  for (int d = 0; sizes && operand && d < operand->ndim; ++d) {
    PyObject* size = PyLong_FromLongLong(operand->shape[d]);
    if (!size || PyTuple_SetItem(sizes, d, size) != 0) Py_CLEAR(sizes);
  }
  return sizes;
}

static PyObject* record(const fo_shortcut* s, const fo_slice_operator* op,
                        const fo_slice_call* call, PyObject* const* wanted, bool has_sums) {
  const fo_tensor* scale = call->scale.tensor;
  // As in PyTorch, a softmax saves its result, and its input may be freed.
  PyObject* saved =
      op->maps ? FO_OBJECTS(s, scale ? call->input : NULL, scale, NULL, call->mask, call->result)
               : FO_OBJECTS(s, call->input, scale, call->bias, call->mask, call->stats);
  PyObject* shapes = has_sums ? Py_BuildValue("NNN", shape_object(call->input), shape_object(scale),
                                              shape_object(call->bias))
                              : Py_NewRef(Py_None);
  PyObject* options = Py_BuildValue("OOOKdNO", wanted[INPUT], wanted[SCALE], wanted[BIAS],
                                    (unsigned long long)call->reduced, call->scale.number, shapes,
                                    op->masks_to_minus_infinity ? Py_True : Py_False);
  const fo_tensor* const operands[] = {call->input, scale, call->bias};
  const fo_node node = {fo_objects_of(s, operands, count_places(wanted)),
                        fo_object_of(s, call->result), saved, options, op->maps};
  return fo_record(fo_hooks.apply_slices[op->id], node);
}

static PyObject* forward(fo_shortcut* s, const fo_slice_operator* op, PyObject* const* args) {
  const bool has_number = fo_is_number(args[SCALE]);
  fo_slice_call call = {.input = s->views, .factor.number = 1};
  call.scale.number = has_number ? fo_number(s, args[SCALE]) : 1;
  call.scale.tensor = has_number ? NULL : fo_floats(s, args[SCALE]);
  call.bias = fo_floats(s, args[BIAS]);
  call.mask = fo_operand(s, args[MASK]);
  const fo_tensor* const operands[] = {call.input, call.scale.tensor, call.bias, call.mask};
  shape whole;
  broadcast(operands, MASK + 1, &whole);
  call.reduced = read_dims(s, op, args[DIM], whole.ndim);

  PyObject* wanted[] = {Py_None, Py_None, Py_None};
  bool is_tracked = false;
  bool has_sums = false;
  for (int i = 0; i < FLOAT_OPERANDS; ++i) {
    if (!fo_is_tracked(s, operands[i])) continue;
    const bool is_summed = is_broadcast(operands[i], &whole);
    is_tracked = fo_take_if(
        s, (is_summed || has_shape(operands[i], &whole)) && fo_hooks.apply_slices[op->id]);
    has_sums |= is_summed;
    wanted[i] = PyTuple_GetItem(fo_torch.dtypes, operands[i]->dtype);
  }
  const fo_dtype dtype = args[DTYPE] == Py_None ? fo_after_autocast(s, promoted(s, operands))
                                                : fo_float_dtype(s, args[DTYPE], FO_F32);
  const bool keeps_dims = fo_flag(s, args[KEEPDIM]);
  call.result = new_result(s, dtype, &whole, op->maps ? 0 : call.reduced, keeps_dims);
  if (!fo_is_taken(s)) return NULL;
  if (is_tracked && op->has_stats) call.stats = new_stats(s, operands, &call, &whole, has_sums);
  if (!FO_RUN(s, fo_run_slice_operator, op, &call)) return NULL;
  return is_tracked ? record(s, op, &call, wanted, has_sums) : fo_object_of(s, call.result);
}

// The scores' gradient times a factor, if `dtype` asks for one.
static const fo_tensor* gradient(fo_shortcut* s, const fo_slice_operator* op, fo_slice_call* call,
                                 const shape* whole, PyObject* dtype, fo_multiplier factor) {
  if (dtype == Py_None) return NULL;
  const fo_dtype own = fo_float_dtype(s, dtype, FO_F32);
  call->result = !op->from_result && has_shape(call->input, whole)
                     ? fo_new_like(s, own, call->input)
                     : fo_new_array(s, own, whole->sizes, whole->ndim);
  call->factor = factor;
  return FO_RUN(s, fo_run_slice_operator, op, call) ? call->result : NULL;
}

// An operand's shape, with all the dims of the whole. Returns how many of them are its own.
static int read_shape(fo_shortcut* s, PyObject* sizes, const shape* whole, shape* padded) {
  const Py_ssize_t ndim = PyTuple_CheckExact(sizes) ? PyTuple_Size(sizes) : -1;
  padded->ndim = 0;
  if (!fo_take_if(s, ndim >= 0 && ndim <= whole->ndim)) return 0;
  for (Py_ssize_t own = ndim - whole->ndim; own < ndim; ++own)
    padded->sizes[padded->ndim++] = own < 0 ? 1 : fo_integer(s, PyTuple_GetItem(sizes, own));
  return (int)ndim;
}

static const fo_tensor* with_all_dims(const fo_tensor* gradient, int ndim, fo_tensor* view) {
  if (!gradient) return NULL;
  *view = *gradient;
  view->ndim = ndim;
  for (int d = 0, own = gradient->ndim - ndim; d < ndim; ++d, ++own) {
    view->shape[d] = own < 0 ? 1 : gradient->shape[own];
    view->strides[d] = own < 0 ? 0 : gradient->strides[own];
  }
  return view;
}

// Finds those of the operands that are broadcast, and with them the input's.
static void sum_gradients(fo_shortcut* s, fo_sums_call call, const shape* whole,
                          PyObject* const* options, const fo_tensor** found) {
  PyObject* shapes = options[SHAPES];
  if (!fo_take_if(s, PyTuple_CheckExact(shapes) && PyTuple_Size(shapes) == FLOAT_OPERANDS)) return;
  for (int d = 0; d < whole->ndim; ++d) fo_take_if(s, whole->sizes[d] > 0);
  const bool is_softmax = call.kind != FO_LOGSUMEXP_TERMS;
  const fo_tensor* const read[] = {call.source, call.input, call.scale.tensor};
  fo_dtype working = call.upstream->dtype;
  fo_tensor views[FLOAT_OPERANDS];
  const fo_tensor** places[] = {&call.to_input, &call.to_scale, &call.to_bias};
  for (int i = 0; i < FLOAT_OPERANDS; ++i) {
    working = fo_working_dtype(working, read[i] ? read[i]->dtype : FO_F32);
    if (options[i] == Py_None) continue;
    shape own;
    const int ndim = read_shape(s, PyTuple_GetItem(shapes, i), whole, &own);
    if (!fo_is_taken(s)) return;
    const bool is_whole =
        ndim == whole->ndim && memcmp(own.sizes, whole->sizes, (size_t)ndim * sizeof(int64_t)) == 0;
    if (is_whole && i != INPUT) continue;
    const fo_dtype dtype = fo_float_dtype(s, options[i], FO_F32);
    working = fo_working_dtype(working, dtype);
    found[i] = i == INPUT && !is_softmax
                   ? fo_new_like(s, dtype, call.input)
                   : fo_new_array(s, dtype, own.sizes + whole->ndim - ndim, ndim);
    *places[i] = with_all_dims(found[i], whole->ndim, &views[i]);
  }
  if (is_softmax) call.stats = new_result(s, working, whole, call.reduced, true);
  if (fo_take_if(s, call.stats != NULL)) (void)FO_RUN(s, fo_sum_gradients, &call);
}

static fo_sum_kind kind_of_terms(const fo_slice_operator* op, PyObject* const* options) {
  if (!op->from_result) return FO_LOGSUMEXP_TERMS;
  return options[MAPS_TO_LOGS] == Py_True ? FO_LOG_SOFTMAX_TERMS : FO_SOFTMAX_TERMS;
}

static PyObject* backward(fo_shortcut* s, const fo_slice_operator* op, PyObject* const* options,
                          PyObject* const* saved) {
  const fo_tensor* input = fo_floats(s, saved[INPUT]);
  const fo_multiplier scale = {fo_floats(s, saved[SCALE]), fo_number(s, options[SCALE_NUMBER])};
  const fo_tensor* kept = fo_floats(s, saved[STATS_OR_RESULT]);
  fo_slice_call call = {.input = op->from_result ? kept : input,
                        .scale = op->from_result ? (fo_multiplier){NULL, 1} : scale,
                        .stats = op->from_result ? NULL : kept,
                        .upstream = s->views,
                        .reduced = PyLong_AsUnsignedLongLongMask(options[REDUCED])};
  call.bias = fo_floats(s, saved[BIAS]);
  call.mask = fo_operand(s, saved[MASK]);
  if (!fo_take_if(s, call.input != NULL)) return NULL;
  shape whole;
  broadcast((const fo_tensor* const[]){call.input, call.scale.tensor, call.bias, call.mask},
            MASK + 1, &whole);

  const fo_tensor* found[FLOAT_OPERANDS] = {NULL};
  bool is_shared = !scale.tensor && scale.number == 1 && options[BIAS] == options[INPUT];
  if (options[SHAPES] != Py_None) {
    fo_sums_call sums = {.kind = kind_of_terms(op, options),
                         .source = call.input,
                         .input = input,
                         .scale = scale,
                         .bias = call.bias,
                         .mask = call.mask,
                         .reduced = call.reduced,
                         .stats = call.stats,
                         .upstream = call.upstream};
    sum_gradients(s, sums, &whole, options, found);
    is_shared &= !found[INPUT] || has_shape(found[INPUT], &whole);
  }
  const fo_multiplier factors[] = {scale, {input, 1}, {NULL, 1}};
  for (int i = 0; i < FLOAT_OPERANDS; ++i) {
    if (found[i]) continue;
    found[i] = i == BIAS && is_shared ? found[INPUT]
                                      : gradient(s, op, &call, &whole, options[i], factors[i]);
  }
  return fo_is_taken(s) ? fo_objects_of(s, found, count_places(options)) : NULL;
}

// (input, scale, bias, mask, dim, keepdim, dtype)
static PyObject* try_forward(const fo_slice_operator* op, PyObject* const* args, Py_ssize_t count) {
  if (!fo_expect_arguments(count, ARGUMENTS)) return NULL;
  fo_shortcut s;
  const bool is_open = fo_open_shortcut(&s, args[INPUT], FO_USUAL_ARRAYS);
  return fo_close_shortcut(&s, is_open ? forward(&s, op, args) : NULL);
}

// For operands of one dtype, and no gradient. Gives (result, signs).
static PyObject* weigh(fo_shortcut* s, const fo_slice_operator* op, PyObject* const* args) {
  fo_slice_call call = {.input = s->views, .scale.number = 1, .factor.number = 1};
  call.weights = fo_floats(s, args[WEIGHTS]);
  if (!call.weights || !fo_take_if(s, call.weights->dtype == call.input->dtype)) return NULL;
  fo_take_if(s, !fo_is_tracked(s, call.input) && !fo_is_tracked(s, call.weights));
  shape whole;
  broadcast((const fo_tensor* const[]){call.input, call.weights}, 2, &whole);
  call.reduced = read_dims(s, op, args[WEIGHED_DIM], whole.ndim);
  const fo_dtype dtype = fo_after_autocast(s, call.input->dtype);
  const bool keeps_dims = fo_flag(s, args[WEIGHED_KEEPDIM]);
  call.result = new_result(s, dtype, &whole, call.reduced, keeps_dims);
  if (fo_flag(s, args[WITH_SIGNS]))
    call.signs = new_result(s, dtype, &whole, call.reduced, keeps_dims);
  return FO_RUN(s, fo_run_slice_operator, op, &call) ? FO_OBJECTS(s, call.result, call.signs)
                                                     : NULL;
}

// (input, weights, dim, keepdim, with_signs)
static PyObject* try_weighing(const fo_slice_operator* op, PyObject* const* args,
                              Py_ssize_t count) {
  if (!fo_expect_arguments(count, WEIGHING_ARGUMENTS)) return NULL;
  fo_shortcut s;
  const bool is_open = fo_open_shortcut(&s, args[INPUT], FO_USUAL_ARRAYS) &&
                       fo_take_if(&s, args[WEIGHTS] != Py_None);
  return fo_close_shortcut(&s, is_open ? weigh(&s, op, args) : NULL);
}

// (options, saved, upstream)
static PyObject* try_backward(const fo_slice_operator* op, PyObject* const* args,
                              Py_ssize_t count) {
  PyObject* options[OPTIONS];
  PyObject* saved[SAVED];
  if (!fo_expect_arguments(count, 3) || !fo_unpack(args[0], options, OPTIONS) ||
      !fo_unpack(args[1], saved, SAVED)) {
    return NULL;
  }
  fo_shortcut s;
  const bool is_open = fo_open_backward(&s, args[2], FO_USUAL_ARRAYS);
  return fo_close_shortcut(&s, is_open ? backward(&s, op, options, saved) : NULL);
}

#define BIND(name, ...)                                                     \
  FO_FASTCALL(fo_py_try_##name) {                                           \
    (void)module;                                                           \
    const fo_slice_operator* op = &fo_##name##_op;                          \
    if (op->weighs) return try_weighing(op, args, count);                   \
    return (op->is_gradient ? try_backward : try_forward)(op, args, count); \
  }
FO_SLICE_OPERATORS(BIND)
