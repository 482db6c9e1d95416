// Cuts work into parts that keep a card busy.
#include "plan/planner.h"

int64_t fo_resident_blocks(const fo_limits* limits, int64_t threads, int64_t shared_bytes,
                           int by_registers) {
  const int64_t by_memory = limits->shared_per_multiprocessor / (shared_bytes + FO_RESERVED_SHARED);
  return limits->multiprocessors *
         fo_clamp(by_memory, 1, (int64_t)by_registers * FO_MAX_THREADS / threads);
}

int64_t fo_splits_to_fill(int64_t units, int64_t resident, int64_t most) {
  int64_t splits = fo_clamp(resident / units, 1, most);
  for (; splits < most; ++splits) {
    const int64_t places = fo_ceil_div(units * splits, resident) * resident;
    if (places >= FO_WAVES_THAT_EVEN_OUT * resident) break;
    if ((places - units * splits) * FO_IDLE_PART_OF_A_THIN_WAVE <= places) break;
  }
  return splits;
}

int64_t fo_even_extent(int64_t size, int64_t most, int64_t grain) {
  if (size <= most || most < grain) return fo_min(size, most);
  const int64_t parts = fo_ceil_div(size, most / grain * grain);
  return fo_ceil_div(fo_ceil_div(size, parts), grain) * grain;
}
