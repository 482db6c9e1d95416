// Events that tell when a call's arrays may be let go: see core/events.h.
#include "runtime/runtime.cuh"

extern "C" {
#include "core/events.h"
}

bool fo_cuda_record_event(int device, void* stream, fo_event* event, fo_error* error) {
  *event = {device, nullptr};
  const fo::DeviceScope scope(device);
  const auto where = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  if (!scope.entered(error) ||
      !fo::check(cudaStreamIsCapturing(where, &capture), "query the stream", error)) {
    return false;
  }
  if (capture != cudaStreamCaptureStatusNone) return true;
  cudaEvent_t made = nullptr;
  if (!fo::check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "make an event", error)) {
    return false;
  }
  if (!fo::check(cudaEventRecord(made, where), "record an event", error)) {
    cudaEventDestroy(made);
    return false;
  }
  event->handle = made;
  return true;
}

bool fo_cuda_event_has_ended(fo_event event, bool wait) {
  const fo::DeviceScope scope(event.device);
  const auto handle = static_cast<cudaEvent_t>(event.handle);
  // In any other mode, asking would spoil a capture that is under way on another stream.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = wait ? cudaEventSynchronize(handle) : cudaEventQuery(handle);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (status != cudaSuccess) cudaGetLastError();
  return status != cudaErrorNotReady;
}

void fo_cuda_destroy_event(fo_event event) {
  const fo::DeviceScope scope(event.device);
  if (cudaEventDestroy(static_cast<cudaEvent_t>(event.handle)) != cudaSuccess) cudaGetLastError();
}

void fo_cuda_ignore_captures(int device) {
  const fo::DeviceScope scope(device);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
}

bool fo_cuda_memory_bytes(int device, size_t* bytes, fo_error* error) {
  cudaDeviceProp properties = {};
  if (!fo::check(cudaGetDeviceProperties(&properties, device), "query the device", error)) {
    return false;
  }
  *bytes = properties.totalGlobalMem;
  return true;
}
