// Launches through the CUDA runtime.
#include "runtime/runtime.cuh"

namespace fo {
namespace {

bool prepare(const void* kernel, const fo_limits& limits, fo_error* error) {
  const auto set = [&](cudaFuncAttribute attribute, int value) {
    return check(cudaFuncSetAttribute(kernel, attribute, value), "prepare a kernel", error);
  };
  return set(cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_per_block) &&
         (limits.max_cluster <= FO_PORTABLE_CLUSTER ||
          set(cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
}

}  // namespace

bool launch_kernel(const void* kernel, std::atomic<uint64_t>* prepared, const void* params,
                   const LaunchShape& shape, const fo_launch& where, fo_error* error) {
  const DeviceScope scope(where.device);
  if (!scope.entered(error)) return false;
  const Context& context = scope.context();
  if (!(prepared->load(std::memory_order_acquire) & context.bit)) {
    if (!prepare(kernel, context.limits, error)) return false;
    prepared->fetch_or(context.bit, std::memory_order_release);
  }

  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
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
