// How a merge is laid over a GPU. A thread takes a share of a row's values at a time.
#ifndef FUSEDOPS_PLAN_MERGE_H
#define FUSEDOPS_PLAN_MERGE_H

#include "plan/plan.h"

#define FO_MERGE_SHARE(wide) ((wide) ? 8 : 16)
// The words that travel as a kernel's argument. A longer table is first written to the workspace.
#define FO_MERGE_TABLE_WORDS 288

struct fo_merge_plan {
  fo_access access;  // FO_VECTOR, FO_GENERAL or FO_WIDE
  bool aligned;      // packs are made of neighbours; if not, neighbouring threads take neighbours
  int threads;
  int head_lanes;  // threads along a row; in backward a power of two, at most a warp
  int part_lanes;  // threads that share the parts: a power of two, and 1 in backward
  int splits;      // blocks along a row; 1 in place and in backward
  int rows_a_block;
  int64_t blocks;
  int shared_bytes;
  size_t workspace_bytes;
  bool early_launch;
};

// Of the request, it heeds access, threads, splits and lanes: the parts', or in backward a row's.
bool fo_plan_merge(const fo_merge_job* job, const fo_limits* limits, const fo_plan_request* request,
                   fo_merge_plan* plan, fo_error* error);

#endif
