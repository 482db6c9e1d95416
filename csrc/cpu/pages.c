#define _DEFAULT_SOURCE  // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include "cpu/pages.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

void fo_advise_written(const fo_operands* operands, int operand) {
  const fo_layout* layout = &operands->layout;
  int64_t bytes = fo_itemsize(operands->dtype[operand]);
  int64_t span = bytes;
  for (int d = 0; d < layout->kept_count + layout->reduced_count; ++d) {
    const fo_dim* dim =
        d < layout->kept_count ? &layout->kept[d] : &layout->reduced[d - layout->kept_count];
    if (dim->stride[operand] == 0) continue;
    bytes *= dim->size;
    span += (dim->size - 1) * dim->stride[operand];
  }
  if (span != bytes || bytes < (int64_t)2 * HUGE_PAGE) return;
  const int64_t head = (int64_t)(-(uintptr_t)operands->data[operand] % HUGE_PAGE);
  // Only advice: a system that has no huge pages refuses it.
  (void)madvise(operands->data[operand] + head, (bytes - head) / HUGE_PAGE * HUGE_PAGE,
                MADV_HUGEPAGE);
}
