// The CUDA runtime: a device's limits, and launches on it.
#include <hardware.cuh>
#include <mutex>

#include "runtime.cuh"

namespace fo {
namespace {

constexpr int kCachedDevices = 64;
constexpr int kPortableCluster = 8;
constexpr int kLargestCluster = 16;

__global__ void probe_kernel() {}

int largest_cluster(int shared_bytes) {
  cudaLaunchConfig_t config = {dim3(kLargestCluster), dim3(FO_MAX_THREADS), size_t(shared_bytes)};
  int size = 0;
  if (cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) ||
      cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           shared_bytes) ||
      cudaOccupancyMaxPotentialClusterSize(&size, probe_kernel, &config)) {
    cudaGetLastError();
    return kPortableCluster;
  }
  return int(fo_clamp(size, 1, kLargestCluster));
}

bool query_limits(int device, fo_limits* limits, fo_error* error) {
  const DeviceScope scope(device);
  const auto get = [&](int* value, cudaDeviceAttr attribute) {
    return check(cudaDeviceGetAttribute(value, attribute, device), "query the device", error);
  };
  int cooperative = 0;
  int clusters = 0;
  cudaFuncAttributes built;
  if (!scope.entered(error) || !get(&limits->multiprocessors, cudaDevAttrMultiProcessorCount) ||
      !get(&limits->shared_per_multiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor) ||
      !get(&limits->shared_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin) ||
      !get(&cooperative, cudaDevAttrCooperativeLaunch) ||
      !get(&clusters, cudaDevAttrClusterLaunch) ||
      !check(cudaFuncGetAttributes(&built, probe_kernel), "load the kernels", error)) {
    return false;
  }
  // What counts is the card that the code was written for, which may be older than this one.
  const bool hopper_code = built.ptxVersion >= 90;
  limits->grid_sync = cooperative != 0;
  limits->early_launch = hopper_code;
  limits->max_cluster = hopper_code && clusters ? largest_cluster(limits->shared_per_block) : 1;
  return true;
}

bool prepare(const void* kernel, int device, fo_error* error) {
  fo_limits limits;
  const auto set = [&](cudaFuncAttribute attribute, int value) {
    return check(cudaFuncSetAttribute(kernel, attribute, value), "prepare a kernel", error);
  };
  return fo_cuda_get_limits(device, &limits, error) &&
         set(cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_per_block) &&
         (limits.max_cluster <= kPortableCluster ||
          set(cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
}

}  // namespace

bool launch_kernel(const void* kernel, std::atomic<uint64_t>* prepared, const void* params,
                   const LaunchShape& shape, const fo_launch& where, fo_error* error) {
  const DeviceScope scope(where.device);
  if (!scope.entered(error)) return false;
  const uint64_t device_bit = where.device < kCachedDevices ? uint64_t(1) << where.device : 0;
  if (!(prepared->load(std::memory_order_acquire) & device_bit)) {
    if (!prepare(kernel, where.device, error)) return false;
    prepared->fetch_or(device_bit, std::memory_order_release);
  }

  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  if (shape.syncs_grid) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  if (shape.early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config = {dim3(unsigned(shape.blocks)),
                                     dim3(shape.threads),
                                     size_t(shape.shared_bytes),
                                     static_cast<cudaStream_t>(where.stream),
                                     attributes,
                                     count};
  void* arguments[] = {const_cast<void*>(params)};
  return check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel", error);
}

}  // namespace fo

bool fo_cuda_get_limits(int device, fo_limits* limits, fo_error* error) {
  static struct {
    std::atomic<bool> known;
    fo_limits limits;
  } cache[fo::kCachedDevices];
  static std::mutex filling;
  if (device < 0 || device >= fo::kCachedDevices) return fo::query_limits(device, limits, error);
  auto& entry = cache[device];
  if (!entry.known.load(std::memory_order_acquire)) {
    const std::lock_guard<std::mutex> lock(filling);
    if (!entry.known.load() && !fo::query_limits(device, &entry.limits, error)) return false;
    entry.known.store(true, std::memory_order_release);
  }
  *limits = entry.limits;
  return true;
}
