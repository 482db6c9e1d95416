// What the files that call the CUDA runtime share. The emulator takes none of them.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "runtime/launch.cuh"

namespace fo {

// Sets the error for a status that is not success, with its remedy if it has one.
bool report(cudaError_t status, const char* doing, fo_error* error);

inline bool check(cudaError_t status, const char* doing, fo_error* error) {
  return status == cudaSuccess || report(status, doing, error);
}

// Null if the driver lacks it.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(function);
}

// What holds for one context. A device can have several, such as green ones with a share of it.
struct Context {
  unsigned long long id;
  int device;
  uint64_t bit;  // its own in a set of contexts, or 0 once they have run out
  fo_limits limits;
};

// Makes a device current for a while. If the thread's context is on that device, it is the one
// used.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();
  bool entered(fo_error* error) const;
  const Context& context() const { return *context_; }

 private:
  bool enter(int device);

  const Context* context_ = nullptr;
  fo_error error_;
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace fo
