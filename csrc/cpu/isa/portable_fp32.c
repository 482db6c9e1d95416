#include "cpu/kernels.h"

#define FO_REAL_BYTES 4
#define FO_KERNELS fo_portable_fp32
#include "cpu/isa/portable.h"
#include "cpu/vector/kernels.h"
