// The steps of a linear loss that only a GPU's back end has: see core/product_job.h.
#ifndef FUSEDOPS_OPS_LINEAR_PRODUCTS_H
#define FUSEDOPS_OPS_LINEAR_PRODUCTS_H

#include "ops/host.h"

// Each matrix is dense along one dim, the result along its last. None is empty. `bias` may be null.
typedef struct {
  const fo_tensor *left, *right, *bias, *result, *workspace;
  bool accumulates, tf32;
} fo_product_call;

bool fo_multiply(const fo_product_call* call, fo_host* host, fo_error* error);

// `values` has one dim, and `factor` none.
bool fo_rescale(const fo_tensor* values, const fo_tensor* factor, fo_host* host, fo_error* error);

#endif
