// Every kernel, for the instruction set and the width that the including file has chosen.
// The headers of this folder are included here alone, in this order.
#include <stdatomic.h>
#include <stdlib.h>
#include <tgmath.h>

#include "core/convert.h"
#include "core/integers.h"
#include "core/linear_rules.h"
#include "core/max_sum.h"
#include "cpu/parallel.h"

// GCC can't always see that the loops that write and read a strip's vectors have one bound.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

// clang-format off
#include "cpu/vector/functions.h"
#include "cpu/vector/access.h"
#include "cpu/skeletons/strips.h"
#include "cpu/skeletons/units.h"
#include "cpu/ops/merge/merge_attention.h"
#include "cpu/ops/tokens/strips.h"
#include "cpu/ops/tokens/plain_losses.h"
#include "cpu/ops/tokens/tokens.h"
#include "cpu/ops/linear/linear.h"
// clang-format on

const fo_cpu_kernels FO_KERNELS = {run_slices, run_merge, run_tokens, run_copy, run_column_sums};
