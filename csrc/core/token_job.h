// One validated call on logits. Each token has a slice of them, along the classes.
#ifndef FUSEDOPS_CORE_TOKEN_JOB_H
#define FUSEDOPS_CORE_TOKEN_JOB_H

#include "core/descriptor.h"
#include "core/layout.h"

// The passes: see core/descriptor.h and ops/tokens/tokens.h. Forward has two halves: a partial
// state over a range of the classes, and the results from the merged states of all ranges.
#define FO_TOKEN_PASSES(X)                                                  \
  X(tokens_forward, .sums = true, .makes_results = true, .can_stage = true) \
  X(tokens_partial, .sums = true, .writes_partial = true)                   \
  X(tokens_finish, .merges = true, .makes_results = true)                   \
  X(tokens_backward, .differentiates = true, .can_stage = true)             \
  X(tokens_fused, .sums = true, .writes_partial = true, .differentiates = true)

typedef enum { FO_NO_TOKEN_PASS, FO_TOKEN_PASSES(FO_LIST_ID) } fo_token_id;

// One that neither sums nor merges reads the stats.
typedef struct {
  fo_token_id id;
  bool sums;            // the logits, into a partial state
  bool merges;          // its input holds partial states, and the axis numbers their ranges
  bool writes_partial;  // in the stats' place
  bool makes_results;
  bool differentiates;
  bool can_stage;  // it has kernels for the strategies without teams
} fo_token_pass;

#define FO_DESCRIBE_TOKEN_PASS(...) FO_DESCRIBE(fo_token_pass, __VA_ARGS__)
FO_TOKEN_PASSES(FO_DESCRIBE_TOKEN_PASS)

// X(name, number, traits...). Exported programs hold the numbers.
#define FO_TOKEN_FORMS(X)                                                \
  X(EACH_LOSS, 0, .is_loss = true)                                       \
  X(MEAN_LOSS, 1, .is_loss = true, .is_reduced = true, .averages = true) \
  X(TOTAL_LOSS, 2, .is_loss = true, .is_reduced = true)                  \
  X(LOGPROBS, 3, .is_loss = false)                                       \
  X(LOGPROBS_AND_ENTROPY, 4, .has_entropy = true)

#define FO_LIST_FORM(name, number, ...) FO_##name = (number),
typedef enum { FO_TOKEN_FORMS(FO_LIST_FORM) } fo_token_form;

typedef struct {
  bool exists;
  bool is_loss, is_reduced, averages, has_entropy;
} fo_form_traits;

#define FO_DESCRIBE_FORM(name, number, ...)                      \
  case number: {                                                 \
    const fo_form_traits traits = {.exists = true, __VA_ARGS__}; \
    return traits;                                               \
  }

static inline fo_form_traits fo_traits_of(int64_t form) {
  const fo_form_traits unknown = {.exists = false};
  switch (form) {
    FO_TOKEN_FORMS(FO_DESCRIBE_FORM)
    default:
      return unknown;
  }
}

static inline bool fo_is_loss(fo_token_form form) { return fo_traits_of(form).is_loss; }

static inline bool fo_is_reduced(fo_token_form form) { return fo_traits_of(form).is_reduced; }

// A pass that makes a gradient reads each result's upstream gradient in that result's place.
// A second stream of logits would come third, as FO_SECOND_INPUT.
enum {
  FO_LOGITS = FO_INPUT,
  FO_GRADIENT = FO_OUTPUT,
  FO_PICKED,  // the loss, or the log-probability of each index
  FO_LSE,
  FO_TOKEN_STATS,
  FO_TOKEN_SCALE,
  FO_CLASS_WEIGHT,
  FO_INDEX,
  FO_ENTROPY,
  FO_TOKEN_WEIGHT,
  FO_CLASS_MASK,
  FO_TOKEN_OPERANDS,
};

// Results that describe a token's scores, and have no gradient: their places, and their bits.
enum {
  FO_ARGMAX_PLACE,
  FO_MEAN_LOGIT_PLACE,
  FO_LOG_SUM_SQ_PROBS_PLACE,
  FO_ENTROPY_PLACE,
  FO_DETAILS
};
enum {
  FO_ARGMAX = 1 << FO_ARGMAX_PLACE,
  FO_MEAN_LOGIT = 1 << FO_MEAN_LOGIT_PLACE,
  FO_LOG_SUM_SQ_PROBS = 1 << FO_LOG_SUM_SQ_PROBS_PLACE,
  FO_ENTROPY_DETAIL = 1 << FO_ENTROPY_PLACE,
};

// A partial state's fields. Each index's score follows, or NaN if it is not in the range.
enum { FO_PARTIAL_MAX, FO_PARTIAL_SUM, FO_PARTIAL_MOMENT, FO_PARTIAL_MASS, FO_PARTIAL_FIELDS };
// After the scores, in a job that `describes`: see core/tokens/details.h.
enum { FO_DETAIL_FIELDS = 9 };
// The stats that the gradients need. The third is there only with entropy or smoothing, and the
// fourth in a job that `counts_classes`. With token weights, the unweighted loss comes last.
enum { FO_STAT_MAX, FO_STAT_EXCESS, FO_STAT_EXTRA, FO_STAT_CLASSES };

// With more indices a token, backward wants those after the first in order.
enum { FO_MOST_UNSORTED_PICKS = 32 };

typedef struct {
  fo_token_form form;
  int64_t first_class;  // of these logits, in the whole vocabulary
  int64_t classes;      // of the whole vocabulary
  int64_t ignore_index;
  double softcap;  // 0 for none
  double smoothing, z_loss;
  int details;       // a set of them
  bool has_ignored;  // whether log-probabilities heed ignore_index, as a loss always does
} fo_token_options;

static inline bool fo_ignores(const fo_token_options* options) {
  return options->has_ignored || fo_is_loss(options->form);
}

// What the layout does not say. Steps are in bytes.
typedef struct {
  int64_t picks;  // indices a token
  int64_t index_step, picked_step, weight_step;
  int64_t field_step;  // between the fields of the partial states that are finished
  char* total;         // the mean or the sum, in FO_PICKED's dtype
  char* divisor;       // of the mean, in the stats' dtype: forward writes it and backward reads it
  // Laid out as one field of the stats.
  char* scale_gradient;
  char* details[FO_DETAILS];
  int stats_fields;
  bool counts_classes;  // smoothing needs the number that a mask keeps, beside their weights' sum
  bool describes;       // it sums what that number and the details need
} fo_token_extras;

typedef struct {
  fo_token_pass pass;
  fo_token_options options;
  fo_token_extras extras;
  double scale;        // stands in for FO_TOKEN_SCALE
  int64_t stats_step;  // between the fields of FO_TOKEN_STATS
  fo_operands operands;
} fo_token_job;

#endif
