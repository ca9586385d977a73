// Streams, copies, and completion tokens, which are events counted in order. The HIP module
// compiles this too.

#include <chrono>
#include <thread>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/runtime/runtime.h"

namespace expertd::cuda {
namespace {

ExpertdCode CreateStream(ExpertdDevice* device, ExpertdStream** stream, ExpertdError* error) {
  cudaStream_t handle;
  EXPERTD_CUDA_TRY(cudaSetDevice(device->index));
  EXPERTD_CUDA_TRY(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
  *stream = new ExpertdStream{.device = device, .handle = handle};
  return EXPERTD_OK;
}

void DestroyStream(ExpertdStream* stream) {
  cudaSetDevice(stream->device->index);
  cudaStreamSynchronize(stream->handle);
  for (cudaEvent_t event : stream->pending) cudaEventDestroy(event);
  for (cudaEvent_t event : stream->spare) cudaEventDestroy(event);
  if (stream->followed != nullptr) cudaEventDestroy(stream->followed);
  cudaStreamDestroy(stream->handle);
  delete stream;
}

ExpertdCode Copy(ExpertdStream* stream, const ExpertdCopy* copy, ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(stream->device->index));
  const auto run = [&](uint64_t row, uint64_t bytes) {
    return cudaMemcpyAsync(static_cast<char*>(copy->to) + row * copy->to_pitch,
                           static_cast<const char*>(copy->from) + row * copy->from_pitch, bytes,
                           cudaMemcpyDefault, stream->handle);
  };
  const uint64_t max_pitch = stream->device->properties.memPitch;
  if (copy->rows <= 1 ||
      (copy->to_pitch == copy->row_bytes && copy->from_pitch == copy->row_bytes)) {
    EXPERTD_CUDA_TRY(run(0, copy->rows * copy->row_bytes));
  } else if (copy->to_pitch > max_pitch || copy->from_pitch > max_pitch) {
    for (uint64_t row = 0; row < copy->rows; ++row) EXPERTD_CUDA_TRY(run(row, copy->row_bytes));
  } else {
    EXPERTD_CUDA_TRY(cudaMemcpy2DAsync(copy->to, copy->to_pitch, copy->from, copy->from_pitch,
                                       copy->row_bytes, copy->rows, cudaMemcpyDefault,
                                       stream->handle));
  }
  return EXPERTD_OK;
}

ExpertdCode Fill(ExpertdStream* stream, void* data, uint8_t value, uint64_t bytes,
                 ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(stream->device->index));
  EXPERTD_CUDA_TRY(cudaMemsetAsync(data, value, bytes, stream->handle));
  return EXPERTD_OK;
}

ExpertdCode Record(ExpertdStream* stream, uint64_t* token, ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(stream->device->index));
  if (stream->spare.empty()) {
    cudaEvent_t event;
    EXPERTD_CUDA_TRY(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    stream->spare.push_back(event);
  }
  EXPERTD_CUDA_TRY(cudaEventRecord(stream->spare.back(), stream->handle));
  stream->pending.push_back(stream->spare.back());
  stream->spare.pop_back();
  *token = stream->finished + stream->pending.size();
  return EXPERTD_OK;
}

// Polls: a blocking wait wakes later than most calls take.
ExpertdCode Wait(ExpertdStream* stream, uint64_t token, uint64_t timeout_ns, ExpertdError* error) {
  const auto start = std::chrono::steady_clock::now();
  while (stream->finished < token) {
    const cudaError_t state = cudaEventQuery(stream->pending.front());
    if (state == cudaErrorNotReady) {
      const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
      if (static_cast<uint64_t>(waited.count()) >= timeout_ns) {
        return Fail(error, EXPERTD_DEADLINE_EXCEEDED, "the device is still working");
      }
      std::this_thread::yield();
      continue;
    }
    EXPERTD_CUDA_TRY(state);
    stream->spare.push_back(stream->pending.front());
    stream->pending.pop_front();
    ++stream->finished;
  }
  return EXPERTD_OK;
}

}  // namespace

void AddStreamFunctions(ExpertdModule& module) {
  module.create_stream = CreateStream;
  module.destroy_stream = DestroyStream;
  module.pace = [](ExpertdStream* stream, const ExpertdPacer* pacer) { stream->pacer = *pacer; };
  module.native_stream = [](ExpertdStream* stream) -> void* { return stream->handle; };
  module.copy = Copy;
  module.fill = Fill;
  module.record = Record;
  module.wait = Wait;
}

}  // namespace expertd::cuda
