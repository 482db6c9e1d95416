// How a job on logits is laid over a GPU: rows or columns with a token a team, packed with a token
// a thread, in panels, or staged.
#ifndef FUSEDOPS_PLAN_TOKENS_H
#define FUSEDOPS_PLAN_TOKENS_H

#include "plan/plan.h"

// Its access is FO_VECTOR (16-byte packs) or FO_SCALAR (single logits) with the usual options: one
// index, a positive number as scale, no softcap, mask or details, and no class weights to smooth
// over. FO_SCALED and FO_GENERAL are the same with any options, and FO_WIDE is FO_GENERAL in fp64.

// That blocks exchange for a token, in a job that describes its scores.
#define FO_DESCRIBED_STATE_VALUES 12

// What a panel keeps for a token in backward.
#define FO_PANEL_TOKEN_MAP_BYTES 24

// As for a linear form's unrounded logits.
static inline bool fo_narrows_gradient(const fo_token_job* job) {
  const fo_operands* operands = &job->operands;
  return !operands->wide && operands->dtype[FO_LOGITS] == FO_F32 &&
         FO_IS_16_BITS(operands->dtype[FO_GRADIENT]);
}

// They have a dtype and an alignment of their own.
static inline bool fo_smooths_over_weights(const fo_token_job* job) {
  return job->options.smoothing != 0 && fo_has(&job->operands, FO_CLASS_WEIGHT);
}

// Of a tile of single logits.
#define FO_TOKEN_DEPTH(wide) ((wide) ? 8 : 24)

bool fo_plan_tokens(const fo_token_job* job, const fo_limits* limits,
                    const fo_plan_request* request, fo_plan* plan, fo_error* error);

#endif
