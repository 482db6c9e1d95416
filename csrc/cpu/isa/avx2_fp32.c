#include "cpu/kernels.h"

#if defined(__x86_64__)
#define FO_REAL_BYTES 4
#define FO_KERNELS fo_avx2_fp32
#include "cpu/isa/avx2.h"
#include "cpu/vector/kernels.h"
#endif
