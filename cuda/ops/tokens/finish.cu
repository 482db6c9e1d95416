// The results, from the partial states of all ranges of the classes.
#include "ops/tokens/params.cuh"

namespace fo {

// A thread a token, or with many indices several threads that share them out.
template <class Real>
FO_KERNEL(2)
void tokens_finish_kernel(FO_PARAMS(TokenParams<Real>) p) {
  using R = Rules<Real>;
  const Seat seat = find_seat<Walk::kColumns>(p);
  const Cursor row = find_token(p, seat.unit);
  wait_for_earlier_kernels();
  auto token = open_token(p, row);
  typename R::fo_token_total total = {0, 0};
  if (row.width > 0) {
    if (p.rules.extras.describes && seat.lane == 0)
      R::fo_write_details(&p.rules, row.at, &token,
                          R::fo_merge_partial_details(&p.rules, row.at, token));
    typename R::fo_token_state others = {-p.rules.highest, 0, 0, 0};
    Real score = NAN;
    if (token.counted) others = R::fo_merge_partials(&p.rules, row.at, token, &score);
    total =
        R::fo_write_results(&p.rules, row.at, token, others, score, seat.lane, 1 << p.lane_bits);
  }
  leave_total(p, blockIdx.x, {1, int(blockDim.x)}, total);
}

template <class Real>
bool start_finish(const fo_token_job& job, const fo_plan& plan, const fo_launch& where,
                  fo_error* error) {
  return launch<tokens_finish_kernel<Real>>(make_token_params<Real>(job, plan, where),
                                            shape_of(plan), where, error);
}

}  // namespace fo

bool fo_cuda_tokens_finish(const fo_token_job* job, const fo_plan* plan, const fo_launch* where,
                           fo_error* error) {
  return (job->operands.wide ? fo::start_finish<double> : fo::start_finish<float>)(*job, *plan,
                                                                                   *where, error);
}
