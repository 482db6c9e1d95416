// The linear forms' shortcuts, on tensors. They decide as fusedops/_torch/ops/linear does.
#include "python/linear.h"

#include "python/shortcuts/tokens.h"

enum { INPUT, WEIGHT, BIAS, OPERANDS, LIMIT = OPERANDS, IS_UNROUNDED, HEAD_ARGUMENTS };
enum { KEPT = OPERANDS, SAVED_OPERANDS };
enum { TOKEN_OPTIONS, PRODUCT_DTYPE, WORKSPACE_LIMIT, KEEPS_FP32, WANTED, OPTIONS };

typedef struct {
  fo_shortcut s;
  fo_py_callbacks callbacks;
  fo_linear_call call;
  const fo_tensor* operands[OPERANDS];
  int wanted;  // bit i asks for operand i's gradient
} head;

static bool read_operands(head* h, PyObject* const* objects) {
  fo_shortcut* s = &h->s;
  h->callbacks = fo_callbacks_over(s->views, s->objects);
  h->callbacks.multiply = fo_hooks.multiply;
  fo_linear_call* call = &h->call;
  *call = (fo_linear_call){.callbacks = &h->callbacks.table};
  h->operands[INPUT] = call->input = s->views;
  h->operands[WEIGHT] = call->weight = fo_floats(s, objects[WEIGHT]);
  h->operands[BIAS] = call->bias = fo_floats(s, objects[BIAS]);
  return fo_take_if(s, s->library == &fo_torch && call->input->ndim > 0 && call->weight &&
                           call->weight->ndim == 2);
}

static fo_dtype autocast_dtype(fo_shortcut* s) {
  const bool on_cuda = s->views->device.kind == FO_CUDA;
  PyObject* answer = PyObject_CallFunction(fo_hooks.autocast_dtype, "s", on_cuda ? "cuda" : "cpu");
  if (!answer) s->standing = FO_FAILED;
  const fo_dtype dtype = fo_float_dtype(s, answer, FO_F32);
  Py_XDECREF(answer);
  return dtype;
}

static fo_dtype product_dtype(head* h) {
  const fo_dtype own = h->call.input->dtype;
  const bool is_cast = own != FO_F64 && fo_is_autocasting(&h->s);
  for (int i = WEIGHT; i < OPERANDS; ++i) {
    const fo_tensor* other = h->operands[i];
    if (other) fo_take_if(&h->s, is_cast ? other->dtype != FO_F64 : other->dtype == own);
  }
  return is_cast ? autocast_dtype(&h->s) : own;
}

// fp16 has no room for a gradient whose loss scale is still to come.
static fo_dtype formed_dtype(fo_dtype operand, fo_dtype products) {
  return operand == products && products != FO_F16 ? products : FO_F32;
}

static void add_gradients(head* h) {
  fo_linear_call* call = &h->call;
  const fo_tensor** const gradients[] = {&call->of_input, &call->of_weight, &call->of_bias};
  for (int i = 0; i < OPERANDS; ++i) {
    const fo_tensor* like = h->operands[i];
    if (!like || !(h->wanted >> i & 1)) continue;
    const fo_dtype dtype = call->is_backward ? like->dtype : formed_dtype(like->dtype, call->dtype);
    *gradients[i] = fo_new_array(&h->s, dtype, like->shape, like->ndim);
  }
  if (!call->is_backward) call->unit = fo_new_array(&h->s, call->tokens.stats->dtype, NULL, 0);
}

// For results of each token: see fusedops/_torch/ops/linear/ahead.py.
static void work_ahead(head* h) {
  fo_linear_needs needs;
  if (h->call.dtype != FO_BF16 || !FO_RUN(&h->s, fo_linear_workspace, &h->call, &needs) ||
      needs.kept_bytes == 0 || fo_is_yes(PyObject_CallNoArgs(fo_hooks.has_saved_tensor_hooks))) {
    return;
  }
  if (h->wanted == 1 << INPUT) {
    add_gradients(h);
  } else {
    h->call.kept = fo_new_bytes(&h->s, needs.kept_bytes);
  }
}

static bool run(head* h) {
  fo_shortcut* s = &h->s;
  fo_linear_needs needs;
  if (!FO_RUN(s, fo_linear_workspace, &h->call, &needs)) return false;
  const fo_tensor* workspace = fo_new_bytes(s, needs.bytes);
  return FO_RUN(s, fo_linear_run, &h->call, workspace);
}

static void complete(head* h) {
  fo_linear_call* call = &h->call;
  call->tokens.options.classes = call->weight->shape[0];
  call->tf32 = call->dtype == FO_F32 && call->input->device.kind == FO_CUDA &&
               fo_is_yes(PyObject_CallNoArgs(fo_hooks.allows_tf32));
}

static PyObject* record(const head* h) {
  const fo_shortcut* s = &h->s;
  const fo_linear_call* call = &h->call;
  // The gradients that forward has formed go beside the options.
  PyObject* options = Py_BuildValue(
      "(NOLOi)N", fo_token_options_of(&call->tokens), PyTuple_GetItem(fo_torch.dtypes, call->dtype),
      (long long)call->limit, call->unrounded ? Py_True : Py_False, h->wanted,
      FO_OBJECTS(s, call->of_input, call->of_weight, call->of_bias, NULL, call->unit));
  const fo_node node = {fo_objects_of(s, h->operands, OPERANDS), fo_token_results(s, &call->tokens),
                        FO_OBJECTS(s, FO_SAVED_TOKENS(&call->tokens), call->input, call->weight,
                                   call->bias, call->kept),
                        options, false};
  return fo_record(fo_hooks.apply_linear_tokens, node);
}

static PyObject* forward(head* h, PyObject* const* args, bool is_loss) {
  fo_shortcut* s = &h->s;
  fo_linear_call* call = &h->call;
  PyObject* const* given = args + HEAD_ARGUMENTS;
  if (!read_operands(h, args)) return NULL;
  call->dtype = product_dtype(h);
  call->limit = fo_integer(s, args[LIMIT]);
  fo_take_if(s, call->limit > 0 && call->limit >> 62 == 0);
  h->wanted = 0;
  for (int i = 0; i < OPERANDS; ++i) h->wanted |= fo_is_tracked(s, h->operands[i]) << i;
  call->tokens = (fo_token_call){.logits = NULL};
  if (!fo_prepare_tokens(s, given, is_loss, call->dtype, call->input->shape, call->input->ndim - 1,
                         h->wanted != 0, &call->tokens)) {
    return NULL;
  }
  call->unrounded = args[IS_UNROUNDED] == Py_True || (is_loss && given[FO_GIVEN_DTYPE] != Py_None &&
                                                      !FO_IS_16_BITS(call->tokens.picked->dtype));
  complete(h);
  if (h->wanted) (fo_is_reduced(call->tokens.options.form) ? add_gradients : work_ahead)(h);
  if (!run(h)) return NULL;
  return h->wanted ? record(h) : fo_token_results(s, &call->tokens);
}

static PyObject* try_forward(PyObject* const* args, Py_ssize_t count, bool is_loss) {
  const int more = is_loss ? FO_LOSS_ARGUMENTS : FO_LOGPROBS_ARGUMENTS;
  if (!fo_expect_arguments(count, HEAD_ARGUMENTS + more)) return NULL;
  head h;
  const bool is_open = fo_open_shortcut(&h.s, args[INPUT], FO_USUAL_ARRAYS);
  return fo_close_shortcut(&h.s, is_open ? forward(&h, args, is_loss) : NULL);
}

FO_FASTCALL(fo_py_try_linear_cross_entropy) {
  (void)module;
  return try_forward(args, count, true);
}

FO_FASTCALL(fo_py_try_linear_token_logprobs) {
  (void)module;
  return try_forward(args, count, false);
}

static PyObject* backward(head* h, PyObject* const* options, PyObject* kept) {
  fo_shortcut* s = &h->s;
  fo_linear_call* call = &h->call;
  call->is_backward = true;
  call->dtype = fo_float_dtype(s, options[PRODUCT_DTYPE], FO_F32);
  call->limit = fo_integer(s, options[WORKSPACE_LIMIT]);
  call->unrounded = options[KEEPS_FP32] == Py_True;
  call->kept = fo_operand(s, kept);
  h->wanted = (int)fo_integer(s, options[WANTED]);
  complete(h);
  add_gradients(h);
  return run(h) ? FO_OBJECTS(s, call->of_input, call->of_weight, call->of_bias) : NULL;
}

// (options, saved, *upstream)
FO_FASTCALL(fo_py_try_linear_tokens_backward) {
  (void)module;
  PyObject* options[OPTIONS];
  PyObject* saved[FO_SAVED_TOKEN_ARRAYS + SAVED_OPERANDS];
  PyObject* const* operands = saved + FO_SAVED_TOKEN_ARRAYS;
  if (!fo_expect_arguments(count, count > 3 ? 5 : 3) || !fo_unpack(args[0], options, OPTIONS) ||
      !fo_unpack(args[1], saved, FO_SAVED_TOKEN_ARRAYS + SAVED_OPERANDS)) {
    return NULL;
  }
  head h;
  const bool is_open =
      fo_open_backward(&h.s, operands[INPUT], FO_USUAL_ARRAYS) && read_operands(&h, operands) &&
      fo_restore_tokens(&h.s, options[TOKEN_OPTIONS], saved, args + 2, count - 2, &h.call.tokens);
  return fo_close_shortcut(&h.s, is_open ? backward(&h, options, operands[KEPT]) : NULL);
}
