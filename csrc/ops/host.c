#include "ops/host.h"

#include "core/integers.h"

const fo_backend* fo_find_backend(const fo_host* host, fo_device device, fo_error* error) {
  if (device.kind == FO_CPU) {
    return host->overrides->cpu_stand_in ? host->overrides->cpu_stand_in : &fo_cpu_backend;
  }
  if (device.kind != FO_CUDA) {
    fo_fail(error, FO_ERROR_DEVICE, "input is on an unsupported device: expected a CPU or CUDA");
    return NULL;
  }
#ifdef FO_CUDA_ARCHITECTURES
  return &fo_cuda_backend;
#else
  fo_fail(error, FO_ERROR_DEVICE,
          "input is on a CUDA device, but fusedops was built without CUDA: put nvcc on PATH or "
          "set CUDA_HOME, then rebuild with pip install --force-reinstall --no-cache-dir");
  return NULL;
#endif
}

bool fo_usable_limits(const fo_host* host, const fo_backend* backend, int device, fo_limits* limits,
                      fo_error* error) {
  if (!backend->get_limits(device, limits, error)) return false;
  const fo_overrides* overrides = host->overrides;
  if (!host->allocate) limits->has_workspace = false;
  if (overrides->no_early_launch) limits->early_launch = false;
  if (overrides->max_cluster > 0) {
    limits->max_cluster = (int)fo_min(limits->max_cluster, overrides->max_cluster);
  }
  if (overrides->multiprocessors > 0) {
    limits->multiprocessors = (int)fo_min(limits->multiprocessors, overrides->multiprocessors);
  }
  return true;
}

bool fo_prepare_launch(fo_host* host, int device, size_t workspace_bytes, fo_launch* launch,
                       fo_error* error) {
  *launch = (fo_launch){device, host->stream, NULL};
  if (workspace_bytes == 0) return true;
  if (!host->allocate) {
    return fo_fail(error, FO_ERROR_ARGUMENT,
                   "this call needs workspace, which fusedops can't allocate for these arrays: "
                   "expected PyTorch's or CuPy's");
  }
  launch->workspace = host->allocate(host, workspace_bytes);
  return launch->workspace || fo_fail(error, FO_ERROR_HOST, "no workspace");
}

bool fo_plan_and_run(const fo_steps* steps, const void* job, const fo_backend* backend, int device,
                     fo_host* host, fo_error* error) {
  fo_limits limits;
  if (!fo_usable_limits(host, backend, device, &limits, error)) return false;
  for (;;) {
    fo_plan plan;
    fo_launch launch;
    if (!steps->plan(job, &limits, &host->overrides->request, &plan, error)) return false;
    if (host->overrides->records) host->overrides->last_plan = plan;
    if (!fo_prepare_launch(host, device, plan.workspace_bytes, &launch, error)) return false;
    host->suspend(host);
    const bool ran = steps->run(backend, job, &plan, &launch, error);
    host->resume(host);
    // A process that has only a share of the GPU can't always place a cluster.
    if (ran || error->kind != FO_ERROR_LAUNCH_SHAPE || limits.max_cluster <= 1) return ran;
    limits.max_cluster = 1;
  }
}
