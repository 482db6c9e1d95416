// What the operators need from whoever calls them.
#ifndef FUSEDOPS_OPS_HOST_H
#define FUSEDOPS_OPS_HOST_H

#include "plan/plan.h"

// For tests and tuning. All zero in normal use.
typedef struct {
  fo_plan_request request;
  const fo_backend* cpu_stand_in;  // takes the CPU's tensors
  int multiprocessors, max_cluster;
  bool no_early_launch;
  fo_plan last_plan;  // written while `records` is set
  bool records;
} fo_overrides;

typedef struct fo_host {
  void* stream;
  // Device memory that stays valid for work queued on the stream. Null if there is no allocator.
  void* (*allocate)(struct fo_host* host, size_t bytes);
  // Bracket the back end's work, which may take long and calls nothing here.
  void (*suspend)(struct fo_host* host);
  void (*resume)(struct fo_host* host);
  fo_overrides* overrides;
} fo_host;

// Null, with the error set, if this build has none for the device.
const fo_backend* fo_find_backend(const fo_host* host, fo_device device, fo_error* error);

// The device's limits, less what this host or its overrides rule out.
bool fo_usable_limits(const fo_host* host, const fo_backend* backend, int device, fo_limits* limits,
                      fo_error* error);

bool fo_prepare_launch(fo_host* host, int device, size_t workspace_bytes, fo_launch* launch,
                       fo_error* error);

// A family's two steps, on a job of its own type.
typedef struct {
  bool (*plan)(const void* job, const fo_limits*, const fo_plan_request*, fo_plan*, fo_error*);
  bool (*run)(const fo_backend*, const void* job, const fo_plan*, const fo_launch*, fo_error*);
} fo_steps;

// If the device refuses a plan's clusters, it plans again without them.
bool fo_plan_and_run(const fo_steps* steps, const void* job, const fo_backend* backend, int device,
                     fo_host* host, fo_error* error);

#endif
