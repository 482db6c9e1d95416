#include "core/layout.h"

#include "core/integers.h"

// A contiguous run shorter than this gives a thread too little to load at once.
enum { SHORTEST_USEFUL_RUN = 16 };

// Whether a step along `a` moves less far through memory than a step along `b`.
static bool is_inside(const fo_family* family, const fo_dim* a, const fo_dim* b) {
  for (int i = 0; i < family->decider_count; ++i) {
    const int64_t along_a = fo_abs(a->stride[family->deciders[i]]);
    const int64_t along_b = fo_abs(b->stride[family->deciders[i]]);
    if (along_a != 0 && along_b != 0 && along_a != along_b) return along_a < along_b;
  }
  return false;
}

bool fo_lies_across(const fo_layout* layout) {
  return is_inside(&layout->family, &layout->kept[0], &layout->reduced[0]);
}

static void insert_sorted(const fo_family* family, fo_dim* dims, int* count, const fo_dim* dim) {
  int at = (*count)++;
  for (; at > 0 && is_inside(family, dim, &dims[at - 1]); --at) dims[at] = dims[at - 1];
  dims[at] = *dim;
}

static bool continues(const fo_family* family, const fo_dim* inner, const fo_dim* outer) {
  for (int operand = 0; operand < family->operands; ++operand) {
    if (outer->stride[operand] != inner->stride[operand] * inner->size) return false;
  }
  return true;
}

// Merges neighbours that every operand steps through evenly. Returns the number of elements.
static int64_t coalesce(const fo_family* family, fo_dim* dims, int* count) {
  if (*count == 0) dims[(*count)++] = (fo_dim){.size = 1};
  int64_t elements = dims[0].size;
  int last = 0;
  for (int d = 1; d < *count; ++d) {
    elements *= dims[d].size;
    if (continues(family, &dims[last], &dims[d])) {
      dims[last].size *= dims[d].size;
    } else {
      dims[++last] = dims[d];
    }
  }
  *count = last + 1;
  if (elements == 0) {
    dims[0] = (fo_dim){.size = 0};
    *count = 1;
  }
  return elements;
}

static void choose_axis(fo_layout* layout) {
  fo_dim* reduced = layout->reduced;
  if (reduced[0].size >= SHORTEST_USEFUL_RUN && !fo_lies_across(layout)) return;
  int longest = 0;
  for (int d = 1; d < layout->reduced_count; ++d) {
    if (reduced[d].size > reduced[longest].size) longest = d;
  }
  const fo_dim axis = reduced[longest];
  for (int d = longest; d > 0; --d) reduced[d] = reduced[d - 1];
  reduced[0] = axis;
}

void fo_build_layout(fo_layout* layout, const fo_family* family, const fo_dim* dims, int ndim,
                     uint64_t reduced) {
  layout->family = *family;
  layout->kept_count = layout->reduced_count = 0;
  for (int d = ndim - 1; d >= 0; --d) {
    if (dims[d].size == 1) continue;
    if (reduced >> d & 1) {
      insert_sorted(family, layout->reduced, &layout->reduced_count, &dims[d]);
    } else {
      insert_sorted(family, layout->kept, &layout->kept_count, &dims[d]);
    }
  }
  layout->slices = coalesce(family, layout->kept, &layout->kept_count);
  const int64_t length = coalesce(family, layout->reduced, &layout->reduced_count);
  layout->segments = 1;
  if (layout->reduced_count > 1) {
    choose_axis(layout);
    layout->segments = length / layout->reduced[0].size;
  }
}

void fo_separate_segments(fo_layout* layout) {
  const fo_family* family = &layout->family;
  if (layout->segments == 1) return;
  if (layout->slices == 1) layout->kept_count = 0;
  for (int d = 1; d < layout->reduced_count; ++d) {
    insert_sorted(family, layout->kept, &layout->kept_count, &layout->reduced[d]);
  }
  layout->slices = coalesce(family, layout->kept, &layout->kept_count);
  layout->reduced_count = 1;
  layout->segments = 1;
}
