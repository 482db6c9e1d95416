#include "cpu/linear.h"

#include <math.h>

#include "core/convert.h"
#include "core/linear_rules.h"

static double weight_of(const fo_gain_job* job, int64_t target) {
  double weight = 1;
  if (job->class_weight.data) {
    fo_read_run(&weight, 1, fo_class_weight_of(job, target), 0, job->class_weight.dtype);
  }
  return weight;
}

static double number_in(const fo_matrix* column, int64_t row) {
  double number = 1;
  if (column->data)
    fo_read_run(&number, 1, column->data + row * column->row_step, 0, column->dtype);
  return number;
}

static double largest_factor(const fo_gain_job* job) {
  if (!job->lifts || (!job->token_weights.data && !job->scales.data)) return 1;
  double largest = 0;
  for (int64_t i = 0; i < job->targets.rows; ++i) {
    if (fo_integer_in(&job->targets, i) == job->ignore_index) continue;
    largest = fmax(largest, fabs(number_in(&job->token_weights, i) * number_in(&job->scales, i)));
  }
  return largest;
}

bool fo_cpu_gain(const fo_gain_job* job, const fo_launch* launch, fo_error* error) {
  (void)launch, (void)error;
  double counted = 0;
  for (int64_t i = 0; job->averages && i < job->targets.rows; ++i) {
    const int64_t target = fo_integer_in(&job->targets, i);
    if (target != job->ignore_index) counted += weight_of(job, target);
  }
  double largest = fabs(weight_of(job, 0));
  for (int64_t i = 1; job->lifts && job->class_weight.data && i < job->class_weight.rows; ++i) {
    largest = fmax(largest, fabs(weight_of(job, i)));
  }
  fo_write_gain(job, counted, largest, largest_factor(job));
  return true;
}
