// Keeps the memory that a graph's mapped calls use for as long as the graph can be launched: its
// kernels would fault on memory that had been unmapped.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_GRAPH_KEEPER_H_
#define EXPERTD_CLIENT_CPP_MAPPED_GRAPH_KEEPER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "absl/status/status.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/cuda/capture.h"

namespace expertd {
inline namespace api {

// They are the process's, since graphs outlive clients. Thread-safe.
class GraphKeeper {
 public:
  // Letting go of a region's mapping waits for nothing. Letting go of a layer waits for the whole
  // GPU, which would spoil another thread's capture, so those are swept only where that is
  // expected.
  static GraphKeeper& OfRegions();
  static GraphKeeper& OfLayers();

  // Call it with the context current.
  absl::Status Keep(const CudaDriver& cuda, const Capture& capture,
                    std::shared_ptr<const void> memory);
  // Lets go of what only ended graphs used. CUDA cannot be called when it reports the end of one.
  void Sweep();

 private:
  struct Kept {
    std::weak_ptr<void> graph;
    std::set<std::shared_ptr<const void>> memory;
  };

  const ProcessMark owner_;
  std::mutex mutex_;
  std::map<uint64_t, Kept> graphs_;  // By their captures' ids. Guarded by mutex_.
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_GRAPH_KEEPER_H_
