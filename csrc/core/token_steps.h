// What is read and written once a token, around the arithmetic of core/token_rules.h. Like that
// header, it serves C and CUDA alike and has no include guard. Whoever includes it has
// core/token_job.h, and defines:
//
//   fo_real, FO_RULE, fo_exp, fo_inverse, fo_product   as for the rules, on numbers
//   fo_read, fo_write   (address, dtype) to and from a fo_real
//   fo_read_index, fo_write_index   the same for an int64_t, which is written as it is
//   FO_STATS_DTYPE(r)
//   FO_ROLLED           keeps a loop from being unrolled, where that would cost registers
//
// `at` holds each operand's address for one token.

typedef struct {
  int64_t first_class, classes, width, ignore_index;
  int64_t class_step, gradient_step, mask_step, stats_step;
  fo_token_extras extras;
  const char* stats_origin;
  fo_real scale, softcap, inverse_softcap, smoothing, z_loss;
  fo_real highest, class_count;
  int details;
  int dtype[FO_TOKEN_OPERANDS];
  bool has[FO_TOKEN_OPERANDS];
  bool is_loss, averages, entropy, smooths, ignores, stops_halfway, finishes, differentiates;
} fo_rules;

typedef bool fo_truth;
#define FO_ALL(number) ((fo_real)(number))
#define FO_SELECT(truth, a, b) ((truth) ? (a) : (b))
#define fo_log1p log1p
#define fo_larger fmax
#define fo_smaller fmin
#define fo_fma fma
#define fo_multiply_add(a, b, c) ((a) * (b) + (c))
#include "core/token_rules.h"

static inline fo_rules fo_make_rules(const fo_token_job* job) {
  const fo_token_options* options = &job->options;
  const fo_operands* operands = &job->operands;
  const fo_dim* axis = &operands->layout.reduced[0];
  fo_rules r;
  r.first_class = options->first_class;
  r.classes = options->classes;
  r.width = axis->size;
  r.ignore_index = options->ignore_index;
  r.class_step = axis->stride[FO_LOGITS];
  r.gradient_step = axis->stride[FO_GRADIENT];
  r.mask_step = axis->stride[FO_CLASS_MASK];
  r.stats_step = job->stats_step;
  r.extras = job->extras;
  r.stats_origin = operands->data[FO_TOKEN_STATS];
  r.scale = (fo_real)job->scale;
  r.softcap = (fo_real)options->softcap;
  r.inverse_softcap = (fo_real)(options->softcap != 0 ? 1 / options->softcap : 0);
  r.smoothing = (fo_real)options->smoothing;
  r.z_loss = (fo_real)options->z_loss;
  r.highest = (fo_real)(sizeof(fo_real) == sizeof(double) ? DBL_MAX : FLT_MAX);
  r.class_count = (fo_real)options->classes;
  r.details = options->details;
  for (int operand = 0; operand < FO_TOKEN_OPERANDS; ++operand) {
    r.dtype[operand] = (int)operands->dtype[operand];
    r.has[operand] = fo_has(operands, operand);
  }
  const fo_form_traits form = fo_traits_of(options->form);
  r.is_loss = form.is_loss;
  r.averages = form.averages;
  r.entropy = form.has_entropy;
  r.smooths = options->smoothing != 0;
  r.ignores = fo_ignores(options);
  r.stops_halfway = job->pass.writes_partial;
  r.finishes = job->pass.merges;
  r.differentiates = job->pass.differentiates;
  return r;
}

#include "core/tokens/operands.h"

// These use it, and not each other.
#include "core/tokens/details.h"
#include "core/tokens/gradients.h"
#include "core/tokens/partials.h"
#include "core/tokens/results.h"
