// A few vectors at once, to and from memory. The way to move them is chosen once for them all, so
// that no loop has a choice in it.
#ifndef FUSEDOPS_CPU_VECTOR_BLOCKS_H
#define FUSEDOPS_CPU_VECTOR_BLOCKS_H

#include "cpu/vector/access.h"

// In bytes.
typedef struct {
  int64_t lane_step, vector_step;
  int64_t ahead;  // to prefetch
  int dtype, itemsize;
} block_steps;

// Up to STRIP vectors. Lanes that don't exist are read as 0, and not written.
typedef struct {
  int vectors;
  int lanes, last_lanes;  // that exist in each vector, and in the last
} block;

// The first of a run's blocks.
INLINE block block_along(int64_t elements) {
  const int length = elements < (int64_t)STRIP * LANES ? (int)elements : STRIP * LANES;
  ASSUME(length > 0);
  return (block){(length + LANES - 1) / LANES, LANES, (length - 1) % LANES + 1};
}

INLINE int lanes_in(block b, int vector) { return vector + 1 < b.vectors ? b.lanes : b.last_lanes; }

// The leading vectors that have all their lanes.
INLINE int whole_vectors(block b) {
  return b.lanes < LANES ? 0 : b.vectors - (b.last_lanes < LANES);
}

INLINE void read_dense_block(const char* from, int64_t step, int64_t ahead, block b, vec* values,
                             int dtype) {
  int k = 0;
#pragma GCC unroll 2
  for (const int whole = whole_vectors(b); k < whole; ++k) {
    values[k] = read_dense(from + k * step, LANES, dtype);
    __builtin_prefetch(pointer((intptr_t)from + k * step + ahead));
  }
#pragma GCC unroll 1
  for (; k < b.vectors; ++k) values[k] = read_dense(from + k * step, b.last_lanes, dtype);
}

INLINE void write_dense_block(char* to, int64_t step, int64_t ahead, block b, const vec* values,
                              int dtype) {
  int k = 0;
#pragma GCC unroll 2
  for (const int whole = whole_vectors(b); k < whole; ++k) {
    write_dense(to + k * step, LANES, values[k], dtype);
    __builtin_prefetch(pointer((intptr_t)to + k * step + ahead), 1);
  }
#pragma GCC unroll 1
  for (; k < b.vectors; ++k) write_dense(to + k * step, b.last_lanes, values[k], dtype);
}

// Whether the next vectors of a square are cheaper to transpose than to move by single elements.
INLINE bool is_transposed(const block_steps* in, block b, int first) {
  return in->vector_step == in->itemsize && b.lanes == b.last_lanes &&
         4 * (b.vectors - first) > LANES;
}

#define EACH_LANE(i) _Pragma("GCC unroll 16") for (int(i) = 0; (i) < LANES; ++(i))

INLINE void transpose(vec* square) {
#pragma GCC unroll 4
  for (int level = LANE_LEVELS - 1; level >= 0; --level) {
    EACH_LANE(i) {
      if (!(i >> level & 1)) exchange(&square[i], &square[i + (1 << level)], 1 << level);
    }
  }
}

// One copy serves the squares at the edges, of every dtype.
NEVER_INLINE void transpose_in_memory(vec* values) {
  vec square[LANES];
  EACH_LANE(i) square[i] = values[i];
  transpose(square);
  EACH_LANE(i) values[i] = square[i];
}

// Each lane's elements follow each other in memory. A last square overlaps the one before it, if it
// can be whole that way. Returns how many vectors it has read.
INLINE int read_transposed(const char* from, block_steps in, block b, vec* values, int dtype) {
  const bool are_whole = b.lanes == LANES && b.vectors >= LANES;
  int k = 0;
  for (; are_whole && is_transposed(&in, b, k); k += LANES) {
    k = k < b.vectors - LANES ? k : b.vectors - LANES;
    const char* row = from + k * in.vector_step;
    vec square[LANES];
    EACH_LANE(i) {
      square[i] = read_dense(row, LANES, dtype);
      __builtin_prefetch(pointer((intptr_t)row + in.ahead));
      row += in.lane_step;
    }
    transpose(square);
    EACH_LANE(i) values[k + i] = square[i];
  }
  for (; is_transposed(&in, b, k); k += LANES) {
    const int count = b.vectors - k < LANES ? b.vectors - k : LANES;
    vec square[LANES];
    read_dense_block(from + k * in.vector_step, in.lane_step, in.ahead,
                     (block){b.lanes, count, count}, square, dtype);
    EACH_VECTOR(i, LANES - b.lanes) square[b.lanes + i] = SPLAT(0);
    transpose_in_memory(square);
    EACH_VECTOR(i, count) values[k + i] = square[i];
  }
  return k;
}

INLINE int write_transposed(char* to, block_steps in, block b, const vec* values, int dtype) {
  const bool are_whole = b.lanes == LANES && b.vectors >= LANES;
  int k = 0;
  for (; are_whole && is_transposed(&in, b, k); k += LANES) {
    k = k < b.vectors - LANES ? k : b.vectors - LANES;
    char* row = to + k * in.vector_step;
    vec square[LANES];
    EACH_LANE(i) square[i] = values[k + i];
    transpose(square);
    EACH_LANE(i) {
      write_dense(row, LANES, square[i], dtype);
      __builtin_prefetch(pointer((intptr_t)row + in.ahead), 1);
      row += in.lane_step;
    }
  }
  for (; is_transposed(&in, b, k); k += LANES) {
    const int count = b.vectors - k < LANES ? b.vectors - k : LANES;
    vec square[LANES];
    EACH_VECTOR(i, LANES) square[i] = values[k + (i < count ? i : 0)];
    transpose_in_memory(square);
    write_dense_block(to + k * in.vector_step, in.lane_step, in.ahead,
                      (block){b.lanes, count, count}, square, dtype);
  }
  return k;
}

// All are gathered before any is loaded, since a load waits for the smaller stores just before it.
INLINE void read_scattered(const char* from, const block_steps* in, block b, int first, vec* values,
                           int dtype) {
  const int64_t lane_step = in->lane_step;
  vec items[STRIP];
  for (int k = first; k < b.vectors; ++k)
    gather(from + k * in->vector_step, lane_step, lanes_in(b, k), (char*)&items[k], dtype);
  for (int k = first; k < b.vectors; ++k) values[k] = read_dense((char*)&items[k], LANES, dtype);
}

INLINE void read_block_of(const char* from, const block_steps* in, block b, vec* values,
                          int dtype) {
  const int64_t step = in->vector_step;
  if (in->lane_step == in->itemsize) {
    read_dense_block(from, step, in->ahead, b, values, dtype);
  } else if (in->lane_step == 0) {
    EACH_VECTOR(k, b.vectors) values[k] = read_repeated(from + k * step, dtype);
    for (int k = whole_vectors(b); k < b.vectors; ++k)
      values[k] = filled(values[k], b.last_lanes, 0);
  } else {
    read_scattered(from, in, b, read_transposed(from, *in, b, values, dtype), values, dtype);
  }
}

INLINE void write_block_of(char* to, const block_steps* in, block b, const vec* values, int dtype) {
  if (in->lane_step == in->itemsize) {
    write_dense_block(to, in->vector_step, in->ahead, b, values, dtype);
    return;
  }
  for (int k = write_transposed(to, *in, b, values, dtype); k < b.vectors; ++k)
    scatter(to + k * in->vector_step, in->lane_step, lanes_in(b, k), values[k], dtype);
}

NEVER_INLINE void read_any_block(const char* from, const block_steps* in, int vectors, int lanes,
                                 int last_lanes, vec* values) {
  WITH_READ_DTYPE(in->dtype, read_block_of, from, in, (block){vectors, lanes, last_lanes}, values);
}

NEVER_INLINE void write_any_block(char* to, const block_steps* in, int vectors, int lanes,
                                  int last_lanes, const vec* values) {
  WITH_DTYPE(in->dtype, write_block_of, to, in, (block){vectors, lanes, last_lanes}, values);
}

// The usual case is spared a call, which shows on an axis of a few elements.
INLINE void read_block(const char* from, const block_steps* in, block b, vec* values) {
  if (is_native(in->lane_step, in->dtype)) {
    read_dense_block(from, in->vector_step, in->ahead, b, values, REAL_DTYPE);
  } else {
    read_any_block(from, in, b.vectors, b.lanes, b.last_lanes, values);
  }
}

INLINE void write_block(char* to, const block_steps* in, block b, const vec* values) {
  if (is_native(in->lane_step, in->dtype)) {
    write_dense_block(to, in->vector_step, in->ahead, b, values, REAL_DTYPE);
  } else {
    write_any_block(to, in, b.vectors, b.lanes, b.last_lanes, values);
  }
}

#endif
