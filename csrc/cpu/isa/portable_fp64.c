#include "cpu/kernels.h"

#define FO_REAL_BYTES 8
#define FO_KERNELS fo_portable_fp64
#include "cpu/isa/portable.h"
#include "cpu/vector/kernels.h"
