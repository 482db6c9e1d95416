// One validated call against soft targets: each token's logits, and beside them a probability or a
// teacher's logit for each class.
#ifndef FUSEDOPS_CORE_SOFT_JOB_H
#define FUSEDOPS_CORE_SOFT_JOB_H

#include "core/backend.h"

enum {
  FO_SOFT_LOGITS = FO_INPUT,
  FO_SOFT_GRADIENT = FO_OUTPUT,
  FO_SOFT_TARGET = FO_SECOND_INPUT,
  FO_SOFT_TARGET_GRADIENT,
  FO_SOFT_CLASS_WEIGHT,
  FO_SOFT_CLASS_MASK,
  // The rest have a value for each token.
  FO_SOFT_LOSS,  // in a job that differentiates, its upstream gradient
  FO_SOFT_STATS,
  FO_SOFT_SCALE,
  FO_SOFT_TOKEN_WEIGHT,
  FO_SOFT_TOKEN_MASK,   // bool or int32
  FO_SOFT_CLASS_COUNT,  // that the class mask keeps, for smoothing
  FO_SOFT_OPERANDS,
};

// The fields of fo_soft_stats, in core/soft/rules.h. Without a teacher there are the first three.
#define FO_SOFT_STATS_FIELDS(X) \
  X(0, max) X(1, rest) X(2, pull) X(3, teacher_max) X(4, teacher_rest) X(5, gap)
enum { FO_STATS_OF_PROBABILITIES = 3, FO_STATS_OF_TEACHER = 6 };

// A GPU's thread takes this many classes at once, and has a ring of such packs in shared memory.
enum { FO_SOFT_PACK = 8, FO_SOFT_RING = 4 };

typedef struct {
  fo_token_form form;  // of a loss
  bool has_teacher;
  double beta, temperature;
  double scale, softcap;  // a cap of 0 is none
  double teacher_scale, teacher_softcap;
  double smoothing, z_loss;
} fo_soft_options;

// What the layout does not say.
typedef struct {
  bool measures;  // the loss and the stats, from the logits. Else it reads the stats.
  bool differentiates;
  int64_t stats_step;  // in bytes, between their fields
  // These are laid out as one field of the stats.
  char* scale_gradient;
  char* details[FO_DETAILS];
  bool describes;

  char* total;  // the mean or the sum
  fo_dtype total_dtype;
  char* count;      // of the counted tokens, written with the total, in the stats' dtype
  char* divisor;    // of the upstream gradient, likewise
  double* carried;  // the sums of losses and tokens, over the jobs that share a total

  // Only on the fused head. The tokens from *end - first on do not exist.
  const int32_t* end;
  int64_t first;
  int64_t slab_step;  // if not 0, the gradient lies in slabs this far apart: see core/head/tiles.h
  // Each model's largest score and its other terms' sum, in fp32, for each token and each tile.
  const char* tile_sums[2];
  int tiles;
} fo_soft_extras;

struct fo_soft_job {
  fo_soft_options options;
  fo_soft_extras extras;
  fo_operands operands;
};

static inline bool fo_mixes(const fo_soft_options* options) {
  return options->beta > 0 && options->beta < 1;
}

#endif
