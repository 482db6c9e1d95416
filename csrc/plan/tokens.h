// How a job on logits is laid over a GPU: rows or columns with a token a team, or packed with
// `groups` tokens a block.
#ifndef FUSEDOPS_PLAN_TOKENS_H
#define FUSEDOPS_PLAN_TOKENS_H

#include "plan/plan.h"

// Its access is FO_VECTOR (16-byte packs) or FO_SCALAR (single logits) with the usual options: one
// index, a positive number as scale, no softcap, and no class weights to smooth over. FO_SCALED and
// FO_GENERAL are the same with any options, and FO_WIDE is FO_GENERAL in fp64.

// Of a tile of single logits.
#define FO_TOKEN_DEPTH(wide) ((wide) ? 8 : 24)

bool fo_plan_tokens(const fo_token_job* job, const fo_limits* limits,
                    const fo_plan_request* request, fo_plan* plan, fo_error* error);

#endif
