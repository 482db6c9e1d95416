// How a linear form's tokens are cut into chunks whose logits fit the workspace.
#ifndef FUSEDOPS_PLAN_CHUNKS_H
#define FUSEDOPS_PLAN_CHUNKS_H

#include "core/tensor.h"

// The runs of tokens whose states ranks exchange at once.
typedef struct {
  int64_t size;    // in tokens, skipped ones included
  int64_t tokens;  // of all the blocks, likewise
  // Where each ends among the tokens that are taken, in order. Null if all are taken.
  const int64_t* ends;
} fo_blocks;

typedef struct {
  int64_t tokens, classes, hidden;
  int itemsize;                // of the products
  bool keeps_logits;           // their gradient gets a buffer of its own
  bool stages_input_gradient;  // so does the input's, on its way to its rows or its dtype
  int64_t limit;               // in bytes
  const fo_blocks* blocks;     // for chunks to end with if they can, or null
  bool widens_logits;          // to fp32, from 16-bit products
  int64_t teacher_bytes;       // for each token
} fo_chunk_job;

typedef struct {
  int64_t bytes_a_token;  // a limit below this is planned for as if it were this
  int64_t product_bytes;  // the limit's share for cuBLAS, or for the CPU's temporaries
  int64_t tokens, count;
  int64_t size;             // of the longest chunk
  int64_t fitting;          // tokens that one chunk has room for
  const fo_blocks* blocks;  // the job's, if every chunk ends where a block does
} fo_chunk_plan;

fo_chunk_plan fo_plan_chunks(const fo_chunk_job* job);

// Where the chunk that begins at `start` ends.
int64_t fo_chunk_end(const fo_chunk_plan* plan, int64_t start);

// There is always one, so that ranks with no tokens still check each other's shards.
int64_t fo_count_blocks(const fo_blocks* blocks);

// How many blocks lie within the first `taken` tokens.
int64_t fo_blocks_within(const fo_blocks* blocks, int64_t taken);

// A row's pitch, in elements.
int64_t fo_padded(int64_t columns, int itemsize);

// The first classes, which cuBLAS can take at full speed. A handful are not worth splitting.
int64_t fo_aligned_classes(int64_t classes, int itemsize);

// Whether the weight's gradient may be summed over the chunks in its own dtype.
bool fo_sums_in_place(const fo_chunk_plan* plan, fo_dtype dtype);

// How many terms one of cuBLAS's products may sum.
int64_t fo_product_depth(int64_t depth, fo_dtype dtype, bool tf32);

#endif
