// What a stream is capturing, and how long that graph lasts. Call these with the context current.

#ifndef EXPERTD_CLIENT_CPP_CUDA_CAPTURE_H_
#define EXPERTD_CLIENT_CPP_CUDA_CAPTURE_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/cpp/cuda/cuda_driver.h"

namespace expertd {
inline namespace api {

struct Capture {
  uint64_t id;  // No other capture of the process has it.
  void* graph;
};

// None unless the stream is capturing.
absl::StatusOr<std::optional<Capture>> CaptureOf(const CudaDriver& cuda, void* stream);

// The result expires with the graph's last copy and launch.
absl::StatusOr<std::weak_ptr<void>> FollowGraph(const CudaDriver& cuda, void* graph);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_CAPTURE_H_
