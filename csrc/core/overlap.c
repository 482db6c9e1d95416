#include "core/overlap.h"

#include "core/integers.h"

enum { SEARCH_STEPS = 1 << 16 };

// The set of sums of stride * count, with 0 <= count <= most for each term. Largest stride first.
typedef struct {
  int size;
  int64_t reach;
  struct {
    int64_t stride, most;
  } terms[2 * FO_MAX_DIMS];
} lattice;

static void add_term(lattice* sums, int64_t stride, int64_t most) {
  if (stride == 0 || most == 0) return;
  sums->reach += stride * most;
  int at = 0;
  while (at < sums->size && sums->terms[at].stride > stride) ++at;
  if (at < sums->size && sums->terms[at].stride == stride) {
    sums->terms[at].most += most;
    return;
  }
  for (int i = sums->size++; i > at; --i) sums->terms[i] = sums->terms[i - 1];
  sums->terms[at].stride = stride;
  sums->terms[at].most = most;
}

// Whether the terms from `first` on, which add up to at most `reach`, can land in [low, high].
static bool can_land(const lattice* sums, int first, int64_t reach, int64_t low, int64_t high,
                     int* steps_left) {
  if (high < 0 || low > reach) return false;
  if (first >= sums->size || --*steps_left < 0) return true;
  const int64_t stride = sums->terms[first].stride;
  const int64_t rest = reach - stride * sums->terms[first].most;
  const int64_t last = fo_min(sums->terms[first].most, high / stride);
  for (int64_t count = fo_ceil_div(fo_max(low - rest, 0), stride); count <= last; ++count) {
    const int64_t taken = count * stride;
    if (can_land(sums, first + 1, rest, low - taken, high - taken, steps_left)) return true;
  }
  return false;
}

// Adds the tensor's dims and returns its lowest address.
static int64_t add_dims(lattice* sums, const fo_tensor* tensor) {
  int64_t lowest = (int64_t)(intptr_t)tensor->data;
  for (int d = 0; d < tensor->ndim; ++d) {
    add_term(sums, fo_abs(tensor->strides[d]), tensor->shape[d] - 1);
    lowest += fo_min(tensor->strides[d], 0) * (tensor->shape[d] - 1);
  }
  return lowest;
}

bool fo_tensors_overlap(const fo_tensor* a, const fo_tensor* b) {
  if (fo_is_empty(a) || fo_is_empty(b)) return false;
  // Count up from a's lowest element and down from b's highest, so that all terms are positive.
  lattice sums;
  sums.size = 0;
  sums.reach = 0;
  const int64_t b_lowest = add_dims(&sums, b);
  const int64_t b_highest = b_lowest + sums.reach;
  const int64_t gap = b_highest - add_dims(&sums, a);
  int steps_left = SEARCH_STEPS;
  return can_land(&sums, 0, sums.reach, gap - fo_itemsize(a->dtype) + 1,
                  gap + fo_itemsize(b->dtype) - 1, &steps_left);
}

bool fo_overlaps_itself(const fo_tensor* tensor) {
  if (fo_is_empty(tensor)) return false;
  // Two distinct indices first differ in some dim d: ask whether the later dims can undo that.
  lattice later;
  later.size = 0;
  later.reach = 0;
  const int slack = fo_itemsize(tensor->dtype) - 1;
  int steps_left = SEARCH_STEPS;
  for (int d = tensor->ndim - 1; d >= 0; --d) {
    const int64_t stride = fo_abs(tensor->strides[d]);
    const int64_t most = tensor->shape[d] - 1;
    if (most == 0) continue;
    const int64_t gap = later.reach / 2 - stride;
    add_term(&later, stride, most - 1);
    if (can_land(&later, 0, later.reach, gap - slack, gap + slack, &steps_left)) return true;
    add_term(&later, stride, most + 1);
  }
  return false;
}

bool fo_same_view(const fo_tensor* a, const fo_tensor* b) {
  if (a->data != b->data || a->ndim != b->ndim) return false;
  if (fo_itemsize(a->dtype) != fo_itemsize(b->dtype)) return false;
  for (int d = 0; d < a->ndim; ++d) {
    if (a->shape[d] != b->shape[d]) return false;
    if (a->shape[d] > 1 && a->strides[d] != b->strides[d]) return false;
  }
  return true;
}
