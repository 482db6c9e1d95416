// Every kernel, for the instruction set and the width that the including file has chosen.
// The headers of this folder are included here alone, in this order.
#include <stdatomic.h>
#include <stdlib.h>
#include <tgmath.h>

#include "core/integers.h"
#include "core/linear_rules.h"
#include "core/max_sum.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"

// GCC can't always see that the loops that write and read a strip's vectors have one bound.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

// clang-format off
#include "cpu/vector/functions.h"
#include "cpu/vector/access.h"
#include "cpu/vector/slice_strips.h"
#include "cpu/vector/slices.h"
#include "cpu/vector/merge.h"
#include "cpu/vector/token_strips.h"
#include "cpu/vector/plain_losses.h"
#include "cpu/vector/tokens.h"
#include "cpu/vector/linear.h"
// clang-format on

const fo_cpu_kernels FO_KERNELS = {run_slices, run_merge, run_tokens, run_copy, run_column_sums};
