// The slice operators' shortcuts.
#include "ops/slices/slices.h"

#include "python/shortcuts/node.h"

// The operands that may get a gradient come first, here and among what is saved.
enum { INPUT, SCALE, BIAS, FLOAT_OPERANDS, MASK = FLOAT_OPERANDS, DIM, KEEPDIM, DTYPE, ARGUMENTS };
enum { STATS_OR_RESULT = MASK + 1, SAVED };
// For each of the first three, its gradient's dtype or None.
enum { REDUCED = FLOAT_OPERANDS, SCALE_NUMBER, OPTIONS };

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

static const fo_tensor* new_stats(fo_shortcut* s, const fo_tensor* const* floats,
                                  const fo_slice_call* call, const shape* whole) {
  const bool has_one_dim = (call->reduced & (call->reduced - 1)) == 0;
  if (has_one_dim && whole->sizes[__builtin_ctzll(call->reduced)] <= FO_LONGEST_RECOMPUTED)
    return NULL;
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

static PyObject* record(const fo_shortcut* s, const fo_slice_operator* op,
                        const fo_slice_call* call, PyObject* const* wanted) {
  const fo_tensor* scale = call->scale.tensor;
  // As in PyTorch, a softmax saves its result, and its input may be freed.
  PyObject* saved =
      op->maps ? FO_OBJECTS(s, scale ? call->input : NULL, scale, NULL, call->mask, call->result)
               : FO_OBJECTS(s, call->input, scale, call->bias, call->mask, call->stats);
  PyObject* options = Py_BuildValue("OOOKd", wanted[INPUT], wanted[SCALE], wanted[BIAS],
                                    (unsigned long long)call->reduced, call->scale.number);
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
  for (int i = 0; i < FLOAT_OPERANDS; ++i) {
    if (!fo_is_tracked(s, operands[i])) continue;
    // A broadcast operand's gradient is a sum, which is left to the front end.
    is_tracked = fo_take_if(s, has_shape(operands[i], &whole) && fo_hooks.apply_slices[op->id]);
    wanted[i] = PyTuple_GetItem(fo_torch.dtypes, operands[i]->dtype);
  }
  const fo_dtype dtype = args[DTYPE] == Py_None ? fo_after_autocast(s, promoted(s, operands))
                                                : fo_float_dtype(s, args[DTYPE], FO_F32);
  const bool keeps_dims = fo_flag(s, args[KEEPDIM]);
  call.result = new_result(s, dtype, &whole, op->maps ? 0 : call.reduced, keeps_dims);
  if (!fo_is_taken(s)) return NULL;
  if (is_tracked && op->has_stats) call.stats = new_stats(s, operands, &call, &whole);
  if (!FO_RUN(s, fo_run_slice_operator, op, &call)) return NULL;
  return is_tracked ? record(s, op, &call, wanted) : fo_object_of(s, call.result);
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

  const fo_tensor* of_scale =
      gradient(s, op, &call, &whole, options[SCALE], (fo_multiplier){input, 1});
  const fo_tensor* of_input = gradient(s, op, &call, &whole, options[INPUT], scale);
  const bool is_shared = !scale.tensor && scale.number == 1 && options[BIAS] == options[INPUT];
  const fo_tensor* of_bias =
      is_shared ? of_input
                : gradient(s, op, &call, &whole, options[BIAS], (fo_multiplier){NULL, 1});
  const fo_tensor* const found[] = {of_input, of_scale, of_bias};
  return fo_is_taken(s) ? fo_objects_of(s, found, count_places(options)) : NULL;
}

// (input, scale, bias, mask, dim, keepdim, dtype)
static PyObject* try_forward(const fo_slice_operator* op, PyObject* const* args, Py_ssize_t count) {
  if (!fo_expect_arguments(count, ARGUMENTS)) return NULL;
  fo_shortcut s;
  const bool is_open = fo_open_shortcut(&s, args[INPUT], FO_USUAL_ARRAYS);
  return fo_close_shortcut(&s, is_open ? forward(&s, op, args) : NULL);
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
    return (op->is_gradient ? try_backward : try_forward)(op, args, count); \
  }
FO_SLICE_OPERATORS(BIND)
