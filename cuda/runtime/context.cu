// The CUDA runtime's contexts: entering one, its limits, and what its errors mean.
#include <map>
#include <mutex>

#include "runtime/runtime.cuh"

namespace fo {
namespace {

__global__ void probe_kernel() {}

int largest_cluster(int shared_bytes) {
  cudaLaunchConfig_t config = {dim3(FO_LARGEST_CLUSTER), dim3(FO_MAX_THREADS),
                               size_t(shared_bytes)};
  int size = 0;
  if (cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) ||
      cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           shared_bytes) ||
      cudaOccupancyMaxPotentialClusterSize(&size, probe_kernel, &config)) {
    cudaGetLastError();
    return FO_PORTABLE_CLUSTER;
  }
  return int(fo_clamp(size, 1, FO_LARGEST_CLUSTER));
}

bool query_limits(int device, fo_limits* limits, fo_error* error) {
  const auto get = [&](int* value, cudaDeviceAttr attribute) {
    return check(cudaDeviceGetAttribute(value, attribute, device), "query the device", error);
  };
  int clusters = 0;
  int major = 0;
  int clock = 0, memory_clock = 0, bus_bits = 0;
  cudaFuncAttributes built;
  if (!get(&limits->multiprocessors, cudaDevAttrMultiProcessorCount) ||
      !get(&limits->shared_per_multiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor) ||
      !get(&limits->shared_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin) ||
      !get(&major, cudaDevAttrComputeCapabilityMajor) || !get(&clock, cudaDevAttrClockRate) ||
      !get(&memory_clock, cudaDevAttrMemoryClockRate) ||
      !get(&bus_bits, cudaDevAttrGlobalMemoryBusWidth) ||
      !get(&clusters, cudaDevAttrClusterLaunch) ||
      !check(cudaFuncGetAttributes(&built, probe_kernel), "load the kernels", error)) {
    return false;
  }
  // What counts is the card that the code was written for, which may be older than this one.
  const bool hopper_code = built.ptxVersion >= 90;
  limits->has_workspace = true;
  const int64_t bandwidth = int64_t(memory_clock) * 2 * bus_bits / 8;  // two transfers a cycle
  limits->bytes_a_cycle = int(bandwidth / fo_max(int64_t(clock) * limits->multiprocessors, 1));
  limits->runs_head = major == 9;
  limits->early_launch = hopper_code;
  limits->max_cluster = hopper_code && clusters ? largest_cluster(limits->shared_per_block) : 1;
  return true;
}

// False in a thread that has no context. Unlike a context's address, its id is never used again.
bool find_current_id(unsigned long long* id) {
  static const auto get_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  return get_id && get_id(nullptr, id) == CUDA_SUCCESS;
}

// The current one, which has this id and is on this device.
const Context* find_context(unsigned long long id, int device, fo_error* error) {
  static std::mutex filling;
  static std::map<unsigned long long, Context> contexts;
  const std::lock_guard<std::mutex> lock(filling);
  if (const auto known = contexts.find(id); known != contexts.end()) return &known->second;
  Context context = {id, device, contexts.size() < 64 ? uint64_t(1) << contexts.size() : 0};
  return query_limits(device, &context.limits, error) ? &(contexts[id] = context) : nullptr;
}

bool report_old_driver(const char* doing, fo_error* error) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) {
    return fo_fail(error, FO_ERROR_DEVICE,
                   "CUDA failed to %s: there is no NVIDIA driver; install one for CUDA %d or later",
                   doing, CUDART_VERSION / 1000);
  }
  return fo_fail(error, FO_ERROR_DEVICE,
                 "CUDA failed to %s: the NVIDIA driver is for CUDA %d.%d, and fusedops was built "
                 "with CUDA %d.%d; update the driver, or rebuild fusedops with the nvcc of CUDA "
                 "%d.%d or earlier (CUDA_HOME chooses it)",
                 doing, driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                 CUDART_VERSION % 1000 / 10, driver / 1000, driver % 1000 / 10);
}

}  // namespace

bool report(cudaError_t status, const char* doing, fo_error* error) {
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver || status == cudaErrorCallRequiresNewerDriver ||
      status == cudaErrorUnsupportedPtxVersion) {
    return report_old_driver(doing, error);
  }
  const bool no_room =
      status == cudaErrorInvalidClusterSize || status == cudaErrorLaunchOutOfResources;
  const bool wrong_card =
      status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction;
  return fo_fail(error, no_room ? FO_ERROR_LAUNCH_SHAPE : FO_ERROR_DEVICE,
                 "CUDA failed to %s: %s%s", doing, cudaGetErrorString(status),
                 wrong_card ? "; rebuild fusedops with FUSEDOPS_CUDA_ARCHS set for this card" : "");
}

DeviceScope::DeviceScope(int device) {
  static thread_local const Context* latest = nullptr;
  unsigned long long id = 0;
  if (latest && latest->device == device && find_current_id(&id) && latest->id == id) {
    context_ = latest;
  } else if (enter(device)) {
    find_current_id(&id);
    latest = context_ = find_context(id, device, &error_);
  }
}

bool DeviceScope::enter(int device) {
  int current = 0;
  if (!check(cudaGetDevice(&current), "select the device", &error_)) return false;
  static const auto get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  get(&previous_);
  // cudaSetDevice would put the device's primary context in the place of the caller's.
  if (previous_ && current == device) return true;
  switched_ = current != device;
  return check(cudaSetDevice(device), "select the device", &error_);
}

// It restores the thread's context and not its device number, since cudaSetDevice(0) in a thread
// that had no context would create one on device 0.
DeviceScope::~DeviceScope() {
  if (!switched_) return;
  static const auto set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  set(previous_);
}

bool DeviceScope::entered(fo_error* error) const {
  if (!context_) *error = error_;
  return context_ != nullptr;
}

}  // namespace fo

bool fo_cuda_get_limits(int device, fo_limits* limits, fo_error* error) {
  const fo::DeviceScope scope(device);
  if (!scope.entered(error)) return false;
  *limits = scope.context().limits;
  return true;
}
