// One validated merge of attention parts, or its backward pass.
//
// A row is one head of one token: `head` values and one LSE. A state is the rows of one part, of
// the result, or of a gradient of either. The states' pointers and strides are a table of words,
// so that any number of parts, dims and layouts reach a kernel in the same way.
#ifndef FUSEDOPS_CORE_MERGE_JOB_H
#define FUSEDOPS_CORE_MERGE_JOB_H

#include "core/descriptor.h"
#include "core/tensor.h"

// See core/descriptor.h.
#define FO_MERGE_OPERATORS(X)              \
  X(merge_attention, .is_gradient = false) \
  X(merge_attention_backward, .is_gradient = true)

typedef enum { FO_NO_MERGE_OPERATOR, FO_MERGE_OPERATORS(FO_LIST_ID) } fo_merge_id;

typedef struct {
  fo_merge_id id;
  bool is_gradient;  // it reads the merged state's upstream gradient, and writes one for each part
} fo_merge_operator;

#define FO_DESCRIBE_MERGE_OPERATOR(...) FO_DESCRIBE(fo_merge_operator, __VA_ARGS__)
FO_MERGE_OPERATORS(FO_DESCRIBE_MERGE_OPERATOR)

// The table starts with the sizes of the rows' dims, innermost first. A layout is these words,
// then the values' stride and the LSE's stride in each of those dims. All strides are in bytes.
enum { FO_VALUES_DTYPE, FO_LSE_DTYPE, FO_HEAD_STRIDE, FO_ROW_STRIDES };

// The states of one role. For state i, the table has its two pointers, values then LSE, at word
// pointers + i * pointers_step, and its layout at layout + i * layout_step.
typedef struct {
  int pointers, pointers_step;        // the step is 0 when they are stacked
  int layout, layout_step;            // the step is 0 when they share a layout
  int64_t values_stride, lse_stride;  // from one stacked state to the next
  bool has_values, has_lse;
} fo_states;

typedef struct {
  fo_merge_operator op;
  bool wide;      // arithmetic in fp64, because some operand is
  bool in_place;  // the result's LSE is a part's
  int ndim, parts;
  int64_t rows, head;
  double log2_base;
  fo_states inputs;
  fo_states merged;     // the result, or in backward its upstream gradient
  fo_states gradients;  // in backward: one for each part
  int words;
  const int64_t* table;
} fo_merge_job;

#endif
