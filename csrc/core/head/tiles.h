// How the fused head cuts its tokens into chunks, and its products into tiles: for C and CUDA
// alike. Only the device knows how many tokens are counted, so it works these out for itself.
#ifndef FUSEDOPS_CORE_HEAD_TILES_H
#define FUSEDOPS_CORE_HEAD_TILES_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define FO_ANYWHERE static inline __host__ __device__
#else
#define FO_ANYWHERE static inline
#endif

enum {
  FO_BAND = 256,          // the rows of a tile, which two blocks share
  FO_MOST_BANDS = 64,     // in a chunk, so that a set of them is one word
  FO_STEP = 64,           // of a product's depth
  FO_FACTOR_COLUMNS = 8,  // that the bias's gradient adds to the hidden states: one pack
  FO_LOGITS_WIDTH = 192,  // the widest tile whose sums one warpgroup can hold
};

// That the gradient products are compiled for, so that any hidden size wastes few columns. The
// weight's gradient takes those up to FO_LOGITS_WIDTH in turns.
#define FO_GRADIENT_WIDTHS(X) X(256) X(232) X(224) X(208) X(192)

FO_ANYWHERE int fo_tiles_over(int extent, int size) { return (extent + size - 1) / size; }

// A matrix in slabs has FO_STEP columns: the first FO_STEP of every row, then the next of every
// row, and so on. So whichever way a product reads it, a box is one run of memory.
FO_ANYWHERE int fo_row_in_slabs(int slab_rows, int row, int column) {
  return column / FO_STEP * slab_rows + row;
}

// A chunk's place among the counted tokens. Its products take whole bands.
typedef struct {
  int64_t first;
  int rows, bands;
  bool is_last;
} fo_span;

// As few chunks of up to `most_bands` as hold the tokens, and as even as can be: each pays for a
// pass over the weight, which a short one has no products to hide. Those that are left have no
// bands, but the first always has one, because it starts the weight's gradient.
FO_ANYWHERE fo_span fo_chunk_span(int64_t counted, int most_bands, int64_t index) {
  const int64_t bands = counted > 0 ? (counted + FO_BAND - 1) / FO_BAND : 1;
  const int64_t chunks = (bands + most_bands - 1) / most_bands;
  const int64_t each = (bands + chunks - 1) / chunks;
  fo_span span = {index * each * FO_BAND, 0, 0, index == chunks - 1};
  if (index >= chunks) return span;
  span.bands = (int)(bands - index * each < each ? bands - index * each : each);
  const int64_t room = (int64_t)span.bands * FO_BAND;
  span.rows = (int)(counted - span.first < room ? counted - span.first : room);
  return span;
}

typedef struct {
  int bands, columns;  // of tiles
  int steps, splits;   // the depth, and the parts that it is cut into
  int group;           // bands that are worked on together, to share the other operand in L2
  uint64_t chosen;     // if not 0, the bands that `bands` counts
} fo_tiling;

typedef struct {
  int band, column, split;
  int first_step, steps;
} fo_tile;

FO_ANYWHERE int fo_count_tiles(const fo_tiling* t) { return t->bands * t->columns * t->splits; }

FO_ANYWHERE fo_tile fo_tile_at(const fo_tiling* t, int index) {
  fo_tile tile = {0, 0, 0, 0, t->steps};
  if (t->splits > 1) {
    tile.split = index / (t->bands * t->columns);
    index -= tile.split * t->bands * t->columns;
    tile.first_step = (int)((uint32_t)t->steps * tile.split / t->splits);
    tile.steps = (int)((uint32_t)t->steps * (tile.split + 1) / t->splits) - tile.first_step;
  }
  const int first = index / (t->group * t->columns) * t->group;
  const int height = t->bands - first < t->group ? t->bands - first : t->group;
  index -= first * t->columns;
  tile.column = index / height;
  tile.band = first + index - tile.column * height;
  if (t->chosen != 0) {
    int skipped = tile.band;
    for (tile.band = 0; !(t->chosen >> tile.band & 1) || skipped-- > 0;) ++tile.band;
  }
  return tile;
}

// In steps, when `workers` take the tiles in waves. Each part of the depth costs `overhead` more,
// for writing its sums and reading them again.
FO_ANYWHERE int64_t fo_time_of(const fo_tiling* t, int workers, int overhead) {
  return (int64_t)fo_tiles_over(fo_count_tiles(t), workers) *
         (fo_tiles_over(t->steps, t->splits) + overhead);
}

// The cut of a long depth that ends soonest.
FO_ANYWHERE int fo_best_splits(const fo_tiling* whole, int workers, int most, int overhead) {
  fo_tiling best = *whole;
  fo_tiling cut = *whole;
  for (cut.splits = 2; cut.splits <= most && cut.splits <= cut.steps; ++cut.splits) {
    if (fo_time_of(&cut, workers, overhead) < fo_time_of(&best, workers, overhead)) best = cut;
  }
  return best.splits;
}

#endif
