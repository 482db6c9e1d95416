// Every threshold that was found by measurement, with its reason. Any value gives right results.
// The GPU's were measured on Hopper. What the kernels are compiled for is in plan/plan.h.
#ifndef FUSEDOPS_PLAN_TUNING_H
#define FUSEDOPS_PLAN_TUNING_H

// The card's memory.
enum {
  FO_CACHE_LINE = 128,
  FO_SECTOR = 32,
  FO_BANKS = 32,  // of shared memory
  FO_BANK_BYTES = 4,
  FO_RESERVED_SHARED = 1024,  // that the driver takes from a multiprocessor for each block
};

// Blocks: plan/slices.c and plan/access.c.
enum {
  // Where nothing asks for more, since a multiprocessor refills sooner with small blocks.
  FO_SMALL_BLOCK = 128,
  // The packed strategy's, whose barriers keep a whole block waiting, and the least for short rows.
  FO_SMALLEST_BLOCK = 64,
  // Blocks that move less than this can't be started fast enough.
  FO_BYTES_A_BLOCK = 8 << 10,
  // Up to this many slices, delay matters more than bandwidth: a thread for each.
  FO_TINY_SLICES = 16384,
  // Rows of fewer elements than this leave a team nothing to share.
  FO_SHORTEST_ROW = 8,
  // A short row's writes go faster in runs of 64 bytes, even at half the work a thread.
  FO_LANES_FOR_WRITES = 4,
  // Below this many columns, rounding a line up to whole warps would idle too many threads.
  FO_WARP_SPACED_COLUMNS = 1024,
};

// Which strategy suits a job: plan/choice.c and plan/tokens.c. Lengths are in elements, or in bytes
// where they say so.
enum {
  // For a smaller job, delay matters more than bandwidth, and panels and boxes take long to start.
  FO_FEWEST_STAGED_ELEMENTS = 1 << 18,
  // Short rows that end inside a pack go faster packed, and so do shorter ones that are written and
  // end inside a sector.
  FO_LONGEST_UNALIGNED_ROW_BYTES = 1024,
  FO_LONGEST_BYTES_OFF_SECTOR = 400,
  // Twice this with options, which cost a panel more.
  FO_LONGEST_PACKED_TRANSPOSITION_BYTES = 256,
  // A box takes groups of about the first size faster than panels do. Below the second, it is not
  // worth its set-up.
  FO_LARGEST_STAGED_GROUP_BYTES = 32 << 10,
  FO_SMALLEST_BOX_BYTES = 12 << 10,
  // A shorter row leaves a team little but the edges that it peels.
  FO_SHORTEST_PEELED_ROW = 64,
  FO_SHORTEST_PEELED_BIASED_BYTES = 352,
  FO_SHORTEST_BYTES_OUT_OF_STEP = 768,  // with its mask or its bias
  // From here on the general tile beats a box, and from the second if its packs are aligned.
  FO_SHORTEST_GENERAL_ROW = 200,
  FO_SHORTEST_ALIGNED_GENERAL_ROW = 48,
  // Across memory it beats one that a cluster must hold, and up to the second, any.
  FO_LONGEST_HELD_BOX = 4096,
  FO_LONGEST_GENERAL_COLUMN = 8,
  // Shorter lines waste most of each load across the axis, and of each unaligned panel or store.
  FO_SHORTEST_LINE_BYTES = 64,
  FO_SHORTEST_PANEL_BYTES = 128,
  // A panel's lanes must merge, which a thread that takes single elements is spared. So panels pay
  // only from these lengths: to sum, and to write as well.
  FO_SHORTEST_SUMMED_PANEL = 340,
  FO_SHORTEST_WRITTEN_PANEL = 48,
  // Plain aligned columns are as fast by teams, but for these lengths: from the first to sum rows
  // that straddle cache lines, and from the second to write.
  FO_SHORTEST_ALIGNED_PANEL = 512,
  FO_SHORTEST_HELD_PANEL = 176,
  // Up to this length, 32-bit sums go faster by panels, and short ragged lines by boxes.
  FO_TALL_AXIS = 6000,
  // A thread takes whole tokens of up to this many bytes. Longer ones leave too few warps room, but
  // in forward a team is slower still, if it peels them or they have 16 bits.
  FO_LONGEST_WHOLE_TOKEN = 448,
  FO_LONGEST_WHOLE_SUMMED_TOKEN = 900,
  // Ragged rows of logits go faster by boxes up to these lengths: in backward, and in forward if
  // they have 16 bits.
  FO_LONGEST_STAGED_RAGGED_GRADIENT = 320,
  FO_LONGEST_STAGED_RAGGED_HALVES = 700,
  // Up to this many bytes, a token's stats cost more to save than to make again.
  FO_LONGEST_SHORT_TOKEN = 128,
};

// The staged strategy: plan/staged. Lengths are in bytes.
enum {
  // A thread's part of a box of whole slices, of one that only a cluster holds, and of a chunk.
  // Each box costs it several hundred instructions, so these are as large as occupancy allows.
  FO_WHOLE_BOX_BYTES = 256,
  FO_TALL_BOX_BYTES = 352,
  FO_CHUNK_BYTES = 192,
  // A cluster that holds a box anyway goes up to this, to have fewer blocks.
  FO_TALLEST_BOX_BYTES = 432,
  // Of the only box of a block that passes over it once.
  FO_PASSING_BOX_BYTES = 320,
  // Its part of a piece of results, which needs room beside a tall box.
  FO_PIECE_BYTES = 64,
  // Runs should be this long. They may be as short as the next two, to keep a slice in one block.
  FO_STAGED_RUN_BYTES = 1024,
  FO_SHORTEST_RUN = 256,
  FO_SHORTEST_HELD_RUN = 128,
  // Merging more lanes than these costs more than going through a slice in chunks.
  FO_MOST_WHOLE_LANES = 8,
  // With these, a chunk has runs of some length both ways.
  FO_TRANSPOSING_LANES = 8,
  FO_FEWEST_BOXES = 3,  // on a multiprocessor, that a box may grow to
  // Of a block that sums, or it would have nothing to overlap.
  FO_FEWEST_CHUNKS = 2,
  // More waves than these make a thin last one harmless.
  FO_WAVES_THAT_EVEN_OUT = 6,
  // Vectors between runs. More of them find no better banks.
  FO_MOST_PADDING = 4,
  // Rows that are read by vectors go faster with these conflicts than as separate runs.
  FO_BEARABLE_VECTOR_CONFLICTS = 16,
};

// The packed strategy: plan/packed.c. Lengths are in bytes.
enum {
  FO_LARGEST_GROUP = 2048,
  // Many blocks of this size fit a multiprocessor, so that some copy while others compute.
  FO_PACKED_THREAD_BYTES = 160,
  // A block with options first makes its table, and a lane reads it for each element.
  FO_SHIFTED_THREAD_BYTES = 224,
  FO_SHIFTED_LANE_BYTES = 400,
  FO_TRANSPOSED_THREAD_BYTES = 320,  // half for the input, and half for the results
  // For a lane, more than the first leaves too few warps, and less than the last too little work.
  // Above the second, more lanes pay even if they spare no bank conflict.
  FO_MOST_A_LANE = 520,
  FO_PLENTY_A_LANE = 280,
  FO_FEWEST_A_LANE = 24,
  // Up to this many turns of shared memory for a load cost less than more lanes do.
  FO_BEARABLE_CONFLICTS = 3,
};

// Panels: plan/panels.c. Lengths are a thread's, in bytes.
enum {
  // A lane's states cost as much to merge as several rows do to sum.
  FO_FEWEST_PANEL_ROWS = 8,
  FO_FEWEST_SPLIT_PANEL_ROWS = 64,
  // A streamed panel gets a lane for each this many rows, until its runs are down to 512 bytes.
  FO_STREAMED_PANEL_ROWS = 64,
  FO_MAPPED_PANEL_ROWS = 16,  // from stats
  FO_STREAMING_LANES = 8,
  // If it transposes, the runs that it writes must be long too.
  FO_TRANSPOSING_PANEL_LANES = 16,
  FO_TRANSPOSED_PANEL_BYTES = 320,
  // A panel that is read twice is cut into this many waves, so that neighbours stay in step.
  FO_WAVES_OF_TWO_PASSES = 6,
  // Its second pass gets short blocks of its own, if that makes this many of each.
  FO_MAPPERS_WORTH_A_LAUNCH = 2,
  // The most rows whose shifts are worth a table in shared memory.
  FO_MOST_HELD_SHIFTS = 2048,
  // Up to this much is fetched at once. A block that only maps streams up to the second.
  FO_WHOLE_PANEL_BYTES = 128,
  FO_MAPPED_PANEL_BYTES = 384,
  // Between two passes.
  FO_HELD_PANEL_BYTES = 416,
  FO_MOST_HELD_LANES = 128,
  // About 250 of these make one memory floor. The edges' are divided by a panel's vectors, and the
  // set-up's by a thread's.
  FO_COST_OF_RAGGED_EDGES = 350,  // which end within sectors
  FO_COST_OF_CLEAN_EDGES = 130,
  FO_COST_OF_READ_EDGES = 220,     // of a panel that is written transposed
  FO_COST_OF_WRITTEN_EDGES = 500,  // of the same, by the vectors down a column
  FO_COST_OF_SET_UP = 380,
  FO_COST_OF_A_CLUSTER = 6,
  FO_COST_OF_AN_UNEVEN_CLUSTER = 9,  // which leaves part of a group of multiprocessors empty
  FO_COST_OF_A_BLOCK = 4,
  FO_COST_OF_A_SMALL_BLOCK = 7,
  FO_COST_OF_IDLING = 60,        // all of a block's threads
  FO_COST_OF_HELD_OPTIONS = 32,  // in 16 bits, where they lengthen each block's turn
  FO_COST_OF_STREAMING = 150,
  FO_COST_OF_STREAMING_TWO_INPUTS = 165,
  FO_COST_OF_TRANSPOSING_TWICE = 200,
  // Those are an H100's. Streaming costs this much less for each byte more, up to an H200's.
  FO_FITTED_BYTES_A_CYCLE = 12,
  FO_COST_OF_A_BYTE_A_CYCLE = 8,
  // The threads that write a column of transposed results: enough for whole sectors, and few enough
  // for each to make up for its set-up.
  FO_VECTORS_A_WRITER = 2,
  FO_FEWEST_WRITERS = 2,
  FO_MOST_WRITERS = 8,
};

// Teams, in the rows and columns strategies: plan/teams.c.
enum {
  // A thread's set-up costs about as much as one tile, so it should have two or more.
  FO_FEWEST_TILES = 2,
  // A general tile is half as long, and each operand adds to the set-up.
  FO_FEWEST_GENERAL_TILES = 8,
  FO_FEWEST_GENERAL_TILES_HELD = 4,
  // From saved stats, a thread in columns first reads those of several slices.
  FO_FEWEST_COLUMN_TILES_TO_MAP = 4,
  // Runs of less than 64 bytes a team and access leave L2 too many requests.
  FO_FEWEST_VECTOR_LANES = 4,
  FO_FEWEST_SCALAR_LANES = 8,
  FO_FEWEST_GENERAL_PACK_LANES = 2,  // which are bound by their instructions
  // In fp64 a lane's own exponentials and shuffles cost more than short runs, so it takes this many
  // elements first.
  FO_FEWEST_WIDE_TO_MAP = 8,
  FO_FEWEST_WIDE_TO_REDUCE = 32,
  FO_FEWEST_LANES_TO_REDUCE = 8,
  // Fewer can't peel up to a cache line, and their writes end within sectors.
  FO_FEWEST_PEELING_WRITERS = 16,
  // Beyond these, a thread's work is shared out: to more warps in rows, or more lanes in columns.
  FO_ROW_TILES_TO_REDUCE = 8,
  FO_WIDE_ROW_TILES_TO_REDUCE = 32,
  FO_COLUMN_TILES_TO_REDUCE = 64,
  FO_COLUMN_BYTES_TO_HOLD = 256,
  // Single elements keep a multiprocessor waiting, so a last, thin wave of long blocks costs more.
  FO_SPACED_COLUMN_TILES_TO_REDUCE = 16,
  // A block's share of a row, of which one tile a thread is in registers. Two such blocks just fit
  // a multiprocessor on Hopper. Half of it in twice the blocks takes 5 to 12% longer.
  FO_ROW_BYTES_TO_HOLD = 128 << 10,
  FO_ROW_TILES_BESIDE_A_MASK = 4,  // that is out of step
  // Of a longer share, too little fits shared memory to be worth the blocks that it keeps out.
  FO_ROW_BYTES_TO_STREAM = 256 << 10,
  // Blocks that share a multiprocessor's memory, so that one loads while the other stores.
  FO_CACHING_BLOCKS = 2,
  // Just past the largest cluster, it still pays to leave one part in this many to L2.
  FO_PARTS_HELD_FOR_ONE_IN_L2 = 8,
  // Threads of this many tiles are split further if their waves leave a sixth of the chip idle.
  FO_TILES_OF_A_LONG_BLOCK = 16,
  FO_IDLE_PART_OF_A_THIN_WAVE = 6,
  // Of small blocks: with fewer, large ones would end thinly.
  FO_FEW_WAVES = 3,
  // Clusters pack badly: a wave of them that should just fit runs as two. So they fill only half,
  // which in fp64 is one block.
  FO_CLUSTERED_BLOCKS_A_MULTIPROCESSOR = 2,
  // On logits, clusters of this size pack worse still, and take 6% longer than those of one more.
  FO_AWKWARD_CLUSTER = 3,
  // With less for each thread than this, a grid's second launch costs more than it spreads.
  FO_TILES_WORTH_A_GRID = 8,
  // Long columns that make fewer waves than this go to one grid. With this many splits each, it is
  // nearly full.
  FO_WAVES_WITHOUT_A_GRID = 4,
  FO_FEWEST_GRID_SPLITS = 4,
  // A long column's team is at most this tall, so that its block reads wide runs.
  FO_GRID_COLUMN_LANES = 8,
  // The most partial states that a lane of a grid's first block should merge, one after another.
  FO_PARTIALS_A_LANE = 16,
};

// Passes over logits: plan/tokens.c.
enum {
  // Below this many bytes, one thread takes a token and L1 gathers its reads.
  FO_SHORTEST_SHARED_TOKEN = 96,
  // A thread's set-up costs about as much as two tiles, and with a result to write, four.
  FO_BACKWARD_TILES = 3,
  FO_BUSY_BACKWARD_TILES = 4,  // at most
  FO_FORWARD_TILES = 16,
  // Short tokens get from 2 to 8 lanes even so, of this many tiles, for the sake of longer runs.
  FO_SHORT_FORWARD_TILES = 4,
  FO_FEWEST_FORWARD_LANES = 2,
  FO_SHORT_FORWARD_LANES = 8,
  // Writes go faster in longer runs.
  FO_FEWEST_BACKWARD_LANES = 8,
  // The lanes above are for jobs that give each multiprocessor at least this many threads.
  FO_THREADS_TO_FILL = 2048,
  // With more indices than classes, or to finish, a token gets a lane for each this many.
  FO_PICKS_A_LANE = 16,
  // Forward's blocks should make one wave, or at least this many. Blocks of the most threads need
  // three times as many.
  FO_FEWEST_TOKEN_WAVES = 4,
};

// The merge: plan/merge.c.
enum {
  // Threads a multiprocessor should have before a small merge stops sharing out its parts.
  FO_ENOUGH_MERGE_THREADS = 224,
  // A thread loads this many parts at once, so fewer are not worth sharing.
  FO_PARTS_A_LANE = 4,
  // More would leave too few of a block's threads along a row.
  FO_MOST_PART_LANES = 16,
  // In backward a thread takes two shares to make up for its set-up, if a row keeps these lanes.
  FO_FEWEST_HEAD_LANES = 4,
};

// The linear forms: plan/chunks.c.
enum {
  // Bytes, a multiple of 16. cuBLAS is several times slower on rows that are not aligned.
  FO_ROW_ALIGNMENT = 128,
  // cuBLAS gets this part of the limit, up to what NVIDIA advises for Hopper.
  FO_PRODUCT_SHARE = 32,
  FO_MOST_PRODUCT_BYTES = 32 << 20,
  // Tokens. A chunk of whole tiles wastes none of a product's work, and one of four tiles or more
  // loses little room to the rounding.
  FO_PRODUCT_TILE = 256,
  FO_SMALL_PRODUCT_TILE = 8,
  FO_FEWEST_ROUNDED_TILES = 4,
  // These two trade accuracy. A bf16 sum has 1.7 times the error of one rounding at 4 chunks, 2.1
  // at 8 and 5.2 at 64.
  FO_MOST_CHUNKS_SUMMED_IN_BF16 = 6,
  // cuBLAS may add a whole vocabulary's terms one by one, and then has 8 times the error.
  FO_DEEPEST_FP32_SUM = 4096,
};

// Soft targets: plan/soft.c.
enum {
  // A thread's packs of eight classes. With this many, joining its team costs little beside them.
  // A teacher's longer set-up takes twice as many.
  FO_SOFT_PACKS_TO_SUM = 32,
  FO_SOFT_PACKS_TO_WRITE = 18,
  FO_MOST_SOFT_WRITERS = 1024,
  // Under a head, one kernel takes the loss and the gradient, and its blocks wait at several joins.
  // That costs more than a short last wave, so teams stay small while they give one wave.
  FO_MOST_HEAD_SOFT_LANES = 256,
  FO_MOST_PLAIN_HEAD_SOFT_LANES = 512,
  FO_HEAD_SOFT_THREADS_TO_FILL = 768,
  // Across memory, a thread takes whole tokens of up to this many bytes in both inputs.
  FO_LONGEST_WHOLE_SOFT_COLUMN = 1024,
};

// The fused head: plan/head.c.
enum {
  // The bands that share the other operand in L2. Of hidden states, these bytes stay there.
  FO_HEAD_RESIDENT_BYTES = 16 << 20,
  // Operands that only pass through are read least by a square of tiles, which has this side.
  FO_HEAD_SQUARE_GROUP = 8,
  // The steps that a worker on the pulls may be ahead of the slowest. Up to this hidden size, the
  // few that share a band stay together by themselves.
  FO_HEAD_PULL_LEAD = 16,
  FO_HEAD_UNPACED_HIDDEN = 1024,
  // The pulls load the weight as it lies, so a tile should start on a sector of 32 bytes.
  FO_HEAD_PULL_GRAIN = 16,
  // A narrower tile of four boxes waits for its loads.
  FO_HEAD_NARROWEST_OF_FOUR_BOXES = 224,
  // What a step of a tile costs beyond its width, in columns.
  FO_HEAD_TILE_OVERHEAD = 27,
  // A part of the pulls' depth costs about this many steps more, for writing and reading its sums.
  FO_HEAD_SPLIT_STEPS = 12,
  FO_HEAD_MOST_SPLITS = 32,
  // Kept for those parts even if a full chunk needs less, since ignored tokens shorten it.
  FO_HEAD_PULLS_BYTES = 96 << 20,
  // With no gradient, chunks that fit this already hide each pass over the weight.
  FO_HEAD_SUMS_BYTES = 60 << 20,
  // Each chunk rounds a bf16 sum of the weight's gradient twice.
  FO_HEAD_CHUNKS_IN_BF16 = 5,
  // A running sum has three bits more and rounds once, so this many cost one rounding to bf16.
  FO_HEAD_CHUNKS_RUNNING = 128,
  // The steps that a tile's tensor cores idle for while either is added to, unless it takes turns.
  FO_HEAD_ADD_STEPS = 3,
  FO_HEAD_RUNNING_STEPS = 5,
  // Each index after the first reads a row of the weight. Past both limits, stored logits cost
  // less.
  FO_HEAD_FEW_PICKS = 64,
  FO_HEAD_CLASSES_A_PICK = 512,
  // Smoothing sums the weight's rows in parts of this many, so that they fill the chip.
  FO_HEAD_MASS_CLASSES = 1024,
};

// The CPU.
enum {
  // Elements that are worth waking a thread for.
  FO_PARALLEL_GRAIN = 1 << 15,
  // A thread that is done early takes another's range.
  FO_RANGES_A_THREAD = 4,
  // With fewer units than this, long slices are cut into pieces, so that every thread has work.
  FO_ENOUGH_ITEMS = 128,
  // Of a walk across: runs this long keep the processor's prefetcher ahead.
  FO_UNIT_VECTORS = 32,
  // Its fewest slices, which in 16 bits fill a cache line.
  FO_NARROWEST_UNIT = 32,
  // Of short rows, which stay in L1 between the passes.
  FO_UNIT_ELEMENTS = 4096,
  // Of rows that are transposed: so few that the next unit's loads overlap this one's arithmetic.
  FO_TRANSPOSED_ELEMENTS = 512,
  // Across an axis this short, and a line of this many vectors, a unit is moved by rows.
  FO_MOST_ROWS = 8,
  FO_FEWEST_ROW_VECTORS = 4,
  // Between its passes a unit is held, converted. It is narrowed to this many elements if it can
  // be.
  FO_HELD_ELEMENTS = 1 << 14,
  // In a job too large for the caches, longer runs of memory gain more than that.
  FO_LARGE_JOBS_UNIT = 1 << 17,
  // Up to about the size of L2, holding its exponentials is cheaper than taking them again,
  FO_MOST_HELD_TERMS = 1 << 19,
  // unless there are so few units that they are better cut into pieces.
  FO_FEWEST_HELD_UNITS = 8,
  // Along a shorter axis, joining the lanes costs more than transposing, so each takes a slice.
  // The operands that would be transposed share this length.
  FO_SHORTEST_AXIS_ALONG = 256,
  FO_FEWEST_AXIS_VECTORS = 24,  // which is less where vectors are narrow
  // A line with fewer, on part of a vector, is gathered from the next dim.
  FO_FEWEST_UNIT_ELEMENTS = 64,
  // Bytes to prefetch ahead, or a strip's loads and its arithmetic would take turns.
  FO_PREFETCH_ALONG = 4096,
  FO_PREFETCH_ACROSS = 512,
  // On a longer axis across, what lies that far along the line would leave L2 before it is used.
  FO_MOST_ROWS_AHEAD = 128,
  FO_PREFETCH_NEAR = 128,
  // A token's own arithmetic costs about as much as this many logits.
  FO_LOGITS_FOR_A_TOKEN = 16,
};

#endif
