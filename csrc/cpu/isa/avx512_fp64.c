#include "cpu/kernels.h"

#if defined(__x86_64__)
#define FO_REAL_BYTES 8
#define FO_KERNELS fo_avx512_fp64
#include "cpu/isa/avx512.h"
#include "cpu/vector/kernels.h"
#endif
