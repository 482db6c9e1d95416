#include "cpu/kernels.h"

#if defined(__aarch64__)
#define FO_REAL_BYTES 8
#define FO_KERNELS fo_neon_fp64
#include "cpu/isa/neon.h"
#include "cpu/vector/kernels.h"
#endif
