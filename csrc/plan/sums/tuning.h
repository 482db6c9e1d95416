// As plan/tuning.h, for sums over a broadcast shape. Any value gives right results.
#ifndef FUSEDOPS_PLAN_SUMS_TUNING_H
#define FUSEDOPS_PLAN_SUMS_TUNING_H

// Along lines: dims.c and lines.c.
enum {
  // A shorter one leaves most of each pack empty, so the longest dim serves as the line.
  FO_SHORTEST_SUMMED_LINE = 4,
  // Elements. Below this, neighbouring teams should be neighbours in memory too.
  FO_SHORTEST_LONE_LINE = 64,
  // Where a line lies within a slice, blocks of this size take up to 6% less than larger ones.
  FO_THREADS_ALONG_SLICES = 128,
  // A thread's set-up costs about as much as two rounds.
  FO_FEWEST_ROUNDS = 8,
  // Up to this many cost less than a second launch.
  FO_ROUNDS_WORTH_A_JOIN = 4,
  // Splits of this many rounds leave few enough partial sums to make several waves of them.
  FO_LONG_SPLIT_ROUNDS = 32,
  FO_SPLIT_WAVES = 4,
  // A thread holds one round in registers. L2 gets this many more: none, or five, cost 10%.
  FO_ROUNDS_AHEAD = 2,
};

// Log-products: product.c.
enum {
  // With fewer rows or columns, a factor is nearly as large as the broadcast shape.
  FO_FEWEST_PRODUCT_LINES = 4,
  // Forward is left to the slice kernels if padding or idle multiprocessors would take more.
  FO_MOST_PRODUCT_WASTE_PERCENT = 60,
  // A thread with one row loads more for each result, but fills the chip with a smaller job.
  FO_SINGLE_ROWS_COST_PERCENT = 35,
  // Forward's depth between barriers. Tall tiles take half, for the sake of shared memory.
  FO_STAGED_DEPTH = 64,
  FO_TALL_TILE_ROWS = 64,
  // Backward: a thread's rows between barriers, and the fewest that are worth loading its entries.
  FO_STAGED_ROWS = 16,
  FO_FEWEST_ROWS_A_LANE = 4,
  FO_MOST_COLUMN_LANES = 8,
  FO_MOST_COLUMN_SPLITS = 32,
  // In the time of one row: loading and writing a thread's entries, and this many partial sums.
  FO_ROWS_FOR_A_TILE = 10,
  FO_PARTIAL_SUMS_FOR_A_ROW = 1 << 18,
};

// The join: join.c.
enum {
  FO_SHORTEST_JOINED_RUN = 8,  // fills a sector
  FO_JOIN_BLOCKS_A_MULTIPROCESSOR = 2,
};

// The CPU: a line of fewer vectors than this would make strips too short for their set-up.
enum { FO_FEWEST_VECTORS_ALONG = 8 };

#endif
