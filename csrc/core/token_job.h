// One validated call on logits. Each token has a slice of them, along the classes.
#ifndef FUSEDOPS_CORE_TOKEN_JOB_H
#define FUSEDOPS_CORE_TOKEN_JOB_H

#include "core/slice_job.h"

// Forward has two halves: a partial state over a range of the classes, and the results from the
// merged states of all ranges. The order of both enums is known to fusedops/_token_options.py.
typedef enum {
  FO_TOKENS_FORWARD,   // both halves at once, for logits that hold every class
  FO_TOKENS_PARTIAL,   // the first half
  FO_TOKENS_FINISH,    // the second: the input holds partial states, and the axis numbers ranges
  FO_TOKENS_GRADIENT,  // from the logits, the stats and the results' upstream gradients
  FO_TOKENS_FUSED,     // a loss's partial state and its gradient, for logits that hold every class
} fo_token_pass;

typedef enum {
  FO_EACH_LOSS,
  FO_MEAN_LOSS,
  FO_TOTAL_LOSS,
  FO_LOGPROBS,
  FO_LOGPROBS_AND_ENTROPY,
  FO_TOKEN_FORMS,
} fo_token_form;

// The operands' places in a layout, beside FO_STATS and FO_SCALE. A pass that makes a gradient
// reads each result's upstream gradient in that result's place.
#define FO_LOGITS FO_INPUT
#define FO_GRADIENT FO_OUTPUT
#define FO_PICKED FO_PER_SLICE  // the loss, or the log-probability of each index
#define FO_LSE FO_UPSTREAM
#define FO_ENTROPY FO_FACTOR
#define FO_INDEX FO_MASK
#define FO_CLASS_WEIGHT FO_BIAS

// A partial state's fields. Each index's score follows, or NaN if it is not in the range.
enum { FO_PARTIAL_MAX, FO_PARTIAL_SUM, FO_PARTIAL_MOMENT, FO_PARTIAL_MASS, FO_PARTIAL_FIELDS };
// The stats that the gradient needs. The last is there only with entropy or smoothing.
enum { FO_STAT_MAX, FO_STAT_EXCESS, FO_STAT_EXTRA };

typedef struct {
  fo_token_pass pass;
  fo_token_form form;
  int64_t first_class;  // of these logits, in the whole vocabulary
  int64_t classes;      // of the whole vocabulary
  int64_t ignore_index;
  double softcap;  // 0 for none
  double smoothing, z_loss;
} fo_token_options;

// What the layout does not say. Steps are in bytes.
typedef struct {
  int64_t picks;  // indices a token
  int64_t index_step, picked_step, weight_step;
  int64_t field_step;  // between the fields of the partial states that are finished
  char* total;         // the mean or the sum, in FO_PICKED's dtype
  char* divisor;       // of the mean, in the stats' dtype: forward writes it and backward reads it
  char* scale_gradient;  // laid out as one field of the stats
} fo_token_extras;

typedef struct {
  fo_token_options options;
  fo_token_extras extras;
  fo_job slices;  // its kernel means nothing
} fo_token_job;

static inline bool fo_is_loss(fo_token_form form) { return form < FO_LOGPROBS; }

static inline bool fo_is_reduced(fo_token_form form) {
  return form == FO_MEAN_LOSS || form == FO_TOTAL_LOSS;
}

static inline bool fo_makes_results(fo_token_pass pass) {
  return pass == FO_TOKENS_FORWARD || pass == FO_TOKENS_FINISH;
}

#endif
