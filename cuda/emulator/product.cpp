// Stands in for cuBLAS, so that tests see the matrices as cuBLAS would be told of them.
#include <hardware.cuh>
#include <vector>

namespace {

void read_row(const fo_matrix& matrix, bool across, int64_t row, fo_dtype dtype,
              std::vector<double>* values) {
  const int64_t item = fo_itemsize(dtype);
  const bool strided = matrix.transposed != across;
  fo_read_run(values->data(), int(values->size()),
              matrix.data + row * (strided ? 1 : matrix.pitch) * item,
              (strided ? matrix.pitch : 1) * item, dtype);
}

}  // namespace

bool fo_cuda_product(const fo_product_job* job, const fo_launch*, fo_error*) {
  const int64_t item = fo_itemsize(job->result_dtype);
  std::vector<std::vector<double>> columns(job->columns, std::vector<double>(job->depth));
  for (int64_t j = 0; j < job->columns; ++j) read_row(job->right, true, j, job->dtype, &columns[j]);
  std::vector<double> left(job->depth), sums(job->columns);
  for (int64_t i = 0; i < job->rows; ++i) {
    read_row(job->left, false, i, job->dtype, &left);
    std::fill(sums.begin(), sums.end(), 0);
    if (job->bias) fo_read_run(sums.data(), int(job->columns), job->bias, item, job->result_dtype);
    if (job->accumulates) read_row(job->result, false, i, job->result_dtype, &sums);
    for (int64_t j = 0; j < job->columns; ++j) {
      for (int64_t k = 0; k < job->depth; ++k) sums[j] += left[k] * columns[j][k];
    }
    fo_write_run(sums.data(), int(job->columns), job->result.data + i * job->result.pitch * item,
                 item, job->result_dtype);
  }
  return true;
}
