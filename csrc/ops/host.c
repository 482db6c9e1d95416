#include "ops/host.h"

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
