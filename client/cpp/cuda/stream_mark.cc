#include "client/cpp/cuda/stream_mark.h"

#include <chrono>
#include <thread>

#include "client/cpp/base/interrupt.h"
#include "client/cpp/base/macros.h"

namespace expertd {
inline namespace api {

StreamMark::~StreamMark() {
  if (event_ == nullptr) return;
  const CudaDriver& cuda = context_->cuda();
  context_->Run([&] { return cuda.Check(cuda.event_destroy(event_), "cuEventDestroy"); })
      .IgnoreError();
}

absl::Status StreamMark::Set(void* stream) {
  const CudaDriver& cuda = context_->cuda();
  return context_->Run([&] {
    if (event_ == nullptr) {
      EXPERTD_CLIENT_TRY(
          cuda.Check(cuda.event_create(&event_, CudaDriver::kNoTiming), "cuEventCreate"));
    }
    return cuda.Check(cuda.event_record(event_, stream), "cuEventRecord");
  });
}

absl::Status StreamMark::Await() const {
  constexpr int kNotReady = 600;  // CUDA_ERROR_NOT_READY
  const CudaDriver& cuda = context_->cuda();
  // It spins, as the driver does, for as long as a nap would be a noticeable part of the wait.
  const auto naps_from = std::chrono::steady_clock::now() + kWaitSlice;
  while (true) {
    int result = kNotReady;
    EXPERTD_CLIENT_TRY(context_->Run([&] {
      result = cuda.event_query(event_);
      return absl::OkStatus();
    }));
    if (result != kNotReady) return cuda.Check(result, "cuEventQuery");
    EXPERTD_CLIENT_TRY(CheckInterrupt());
    if (std::chrono::steady_clock::now() > naps_from)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

absl::Status AwaitStream(const CudaStream& stream) {
  const auto context = CudaContext::Retain(stream.ordinal);
  if (!context.ok()) return context.status();
  StreamMark mark(*context);
  EXPERTD_CLIENT_TRY(mark.Set(stream.handle));
  return mark.Await();
}

}  // namespace api
}  // namespace expertd
