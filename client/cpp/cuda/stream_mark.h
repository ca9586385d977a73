// A point in a CUDA stream's work. Unlike the driver's own waits, waiting for one can be
// interrupted, and does not spoil a graph that another thread is capturing.

#ifndef EXPERTD_CLIENT_CPP_CUDA_STREAM_MARK_H_
#define EXPERTD_CLIENT_CPP_CUDA_STREAM_MARK_H_

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "client/cpp/cuda/cuda_context.h"
#include "expertd/cuda.h"

namespace expertd {
inline namespace api {

// For one thread at a time.
class StreamMark {
 public:
  explicit StreamMark(std::shared_ptr<const CudaContext> context) : context_(std::move(context)) {}
  StreamMark(const StreamMark&) = delete;
  StreamMark& operator=(const StreamMark&) = delete;
  ~StreamMark();

  // Moves the mark to the end of the work that `stream` has now.
  absl::Status Set(void* stream);
  // After Set: until the stream is past the mark, or this thread is interrupted.
  absl::Status Await() const;

 private:
  const std::shared_ptr<const CudaContext> context_;
  void* event_ = nullptr;
};

// Sets a mark, and awaits it.
absl::Status AwaitStream(const CudaStream& stream);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_STREAM_MARK_H_
