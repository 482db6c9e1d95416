// The parts of core/linear_jobs.h's jobs that the CPU and CUDA do alike.
#ifndef FUSEDOPS_CORE_LINEAR_RULES_H
#define FUSEDOPS_CORE_LINEAR_RULES_H

#include "core/linear_jobs.h"

#ifdef __CUDACC__
#define FO_LINEAR_RULE static __device__ __forceinline__
#else
#define FO_LINEAR_RULE static inline
#endif

#define FO_FP16_ROOM 32768.0
#define FO_LARGEST_FP16_LSE 1024  // that a z-loss has room for

FO_LINEAR_RULE int64_t fo_integer_in(const fo_matrix* column, int64_t row) {
  const char* at = column->data + row * column->row_step;
#ifdef __CUDACC__
  return column->dtype == FO_I32 ? *(const int32_t*)at : *(const int64_t*)at;
#else
  return fo_load_index(at, column->dtype);
#endif
}

FO_LINEAR_RULE const char* fo_nested_row(const fo_nested_matrix* from, int64_t row) {
  const char* at = from->matrix.data;
  for (int d = 0; d < from->inner_dims; ++d) {
    const int64_t outer = row / from->inner[d].size;
    at += (row - outer * from->inner[d].size) * from->inner[d].step;
    row = outer;
  }
  return at + row * from->matrix.row_step;
}

// Null for a row that is filled, or that does not exist.
FO_LINEAR_RULE const char* fo_copy_source(const fo_copy_job* job, int64_t i) {
  const fo_nested_matrix* from = &job->from;
  int64_t row = job->from_rows.data ? fo_integer_in(&job->from_rows, i) : job->first + i;
  if (!from->matrix.data || row < 0 || row >= from->matrix.rows) return NULL;
  if (job->targets.data && fo_integer_in(&job->targets, i) == job->ignore_index) return NULL;
  return fo_nested_row(from, row);
}

// Null for a row that does not exist.
FO_LINEAR_RULE char* fo_copy_destination(const fo_copy_job* job, int64_t i) {
  const int64_t row = job->to_rows.data ? fo_integer_in(&job->to_rows, i) : i;
  return row >= 0 && row < job->to.rows ? job->to.data + row * job->to.row_step : NULL;
}

// A target out of range, whose loss is NaN, takes the nearest class's.
FO_LINEAR_RULE const char* fo_class_weight_of(const fo_gain_job* job, int64_t target) {
  const int64_t last = job->class_weight.rows - 1;
  const int64_t row = target < 0 ? 0 : target < last ? target : last;
  return job->class_weight.data + row * job->class_weight.row_step;
}

FO_LINEAR_RULE void fo_write_gain_number(const fo_matrix* row, int place, double value) {
  if (row->dtype == FO_F64) {
    ((double*)row->data)[place] = value;
  } else {
    ((float*)row->data)[place] = (float)value;
  }
}

// `counted` sums the targets' class weights, and `largest` is the greatest size of any. `factor` is
// that of a counted token's own weight times its own scale.
FO_LINEAR_RULE void fo_write_gain(const fo_gain_job* job, double counted, double largest,
                                  double factor) {
  const double divisor = job->averages ? counted : 1;
  const double bound = (largest + job->z_loss * 2 * FO_LARGEST_FP16_LSE) * job->scale * factor;
  const double gain = job->lifts ? FO_FP16_ROOM / (bound < 1e-20 ? 1e-20 : bound) : 1;
  // A lifted gradient is divided only later, by the unit.
  const double inverse_unit = job->lifts ? gain * divisor : 1;
  fo_write_gain_number(&job->numbers, FO_GAIN, gain);
  fo_write_gain_number(&job->numbers, FO_DIVISOR, job->lifts ? 1 : divisor);
  fo_write_gain_number(&job->numbers, FO_INVERSE_UNIT, inverse_unit);
  fo_write_gain_number(&job->unit, 0, inverse_unit == 0 ? 0 : 1 / inverse_unit);
}

#endif
