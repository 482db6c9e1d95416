// What the files that call the CUDA runtime share. The emulator takes none of them.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "launch.cuh"

namespace fo {

inline bool check(cudaError_t status, const char* doing, fo_error* error) {
  if (status == cudaSuccess) return true;
  cudaGetLastError();
  const bool no_room = status == cudaErrorCooperativeLaunchTooLarge ||
                       status == cudaErrorInvalidClusterSize ||
                       status == cudaErrorLaunchOutOfResources;
  const bool wrong_card =
      status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction;
  return fo_fail(error, no_room ? FO_ERROR_LAUNCH_SHAPE : FO_ERROR_DEVICE,
                 "CUDA failed to %s: %s%s", doing, cudaGetErrorString(status),
                 wrong_card ? "; rebuild fusedops with FUSEDOPS_CUDA_ARCHS set for this card" : "");
}

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Function>(function);
}

// Makes a device current for a while. It restores the thread's context and not its device number,
// since cudaSetDevice(0) in a thread that had no context would create one on device 0.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    int current = 0;
    status_ = cudaGetDevice(&current);
    if (status_ != cudaSuccess || current == device) return;
    static const auto get = driver_function<CUresult (*)(CUcontext*)>("cuCtxGetCurrent");
    switched_ = get && get(&previous_) == CUDA_SUCCESS;
    status_ = cudaSetDevice(device);
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (!switched_) return;
    static const auto set = driver_function<CUresult (*)(CUcontext)>("cuCtxSetCurrent");
    if (set) set(previous_);
  }
  bool entered(fo_error* error) const { return check(status_, "select the device", error); }

 private:
  cudaError_t status_;
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace fo
