// The CUDA stream of a stream-ordered call. docs/graphs.md describes such calls.

#ifndef EXPERTD_CUDA_H_
#define EXPERTD_CUDA_H_

#include "absl/status/status.h"

namespace expertd {
inline namespace api {

struct CudaStream {
  void* handle = nullptr;  // A cudaStream_t of the primary context; null is the legacy default one.
  int ordinal = 0;         // Of its GPU, in this process's numbering.

  bool operator==(const CudaStream&) const = default;
};

// Whether work on it now goes into a graph.
bool IsCapturing(const CudaStream& stream);

// Whether a call's error is that of an earlier, stream-ordered call. The call itself has then not
// run.
bool IsEarlierFailure(const absl::Status& status);

// Whether a call has failed only because it cannot be mapped, under LaunchMode::kMapped.
bool IsMappingRefusal(const absl::Status& status);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CUDA_H_
