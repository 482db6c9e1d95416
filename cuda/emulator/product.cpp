// Stands in for cuBLAS, so that tests see the matrices as cuBLAS would be told of them.
#include <hardware.cuh>
#include <vector>

namespace {

std::vector<double> read_row(const fo_matrix& m, int64_t row) {
  const int64_t item = fo_itemsize(m.dtype);
  const bool by_rows = fo_has_dense_rows(m);
  const int64_t pitch = fo_pitch(by_rows ? m : fo_transposed(m));
  std::vector<double> values(m.columns);
  fo_read_run(values.data(), int(m.columns), m.data + row * (by_rows ? pitch : 1) * item,
              (by_rows ? 1 : pitch) * item, m.dtype);
  return values;
}

bool is_as_promised(const fo_product_job& job) {
  const fo_matrix &left = job.left, &right = job.right, &bias = job.bias, &result = job.result;
  return fo_is_dense(left) && fo_is_dense(right) && fo_has_dense_rows(result) &&
         left.rows == result.rows && left.columns == right.rows &&
         right.columns == result.columns && left.dtype == right.dtype &&
         (result.dtype == left.dtype || result.dtype == FO_F32) &&
         (!bias.data || (fo_has_dense_rows(bias) && bias.dtype == result.dtype &&
                         reinterpret_cast<uintptr_t>(bias.data) % FO_VECTOR_BYTES == 0));
}

}  // namespace

bool fo_cuda_product(const fo_product_job* job, const fo_launch*, fo_error* error) {
  if (!is_as_promised(*job)) return fo_fail(error, FO_ERROR_DEVICE, "cuBLAS can't take a product");
  const fo_matrix& result = job->result;
  // Some of its workspace, so that a test fails if anything else lies there.
  std::fill_n(job->workspace, std::min<size_t>(job->workspace_bytes, 1 << 16), char(-1));
  std::vector<std::vector<double>> columns;
  for (int64_t j = 0; j < result.columns; ++j) {
    columns.push_back(read_row(fo_transposed(job->right), j));
  }
  for (int64_t i = 0; i < result.rows; ++i) {
    const std::vector<double> left = read_row(job->left, i);
    std::vector<double> sums = job->bias.data     ? read_row(job->bias, 0)
                               : job->accumulates ? read_row(result, i)
                                                  : std::vector<double>(result.columns);
    for (int64_t j = 0; j < result.columns; ++j) {
      for (size_t k = 0; k < left.size(); ++k) sums[j] += left[k] * columns[j][k];
    }
    const int64_t item = fo_itemsize(result.dtype);
    fo_write_run(sums.data(), int(result.columns), result.data + i * fo_pitch(result) * item, item,
                 result.dtype);
  }
  return true;
}
