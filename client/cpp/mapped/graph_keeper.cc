#include "client/cpp/mapped/graph_keeper.h"

#include <bit>
#include <utility>

#include "client/cpp/base/macros.h"

namespace expertd {
inline namespace api {

// Neither is destroyed, as CUDA may have gone before a static's destructor runs.
GraphKeeper& GraphKeeper::OfRegions() {
  static auto& keeper = *new GraphKeeper;
  return keeper;
}

GraphKeeper& GraphKeeper::OfLayers() {
  static auto& keeper = *new GraphKeeper;
  return keeper;
}

absl::Status GraphKeeper::Keep(const CudaDriver& cuda, const Capture& capture,
                               std::shared_ptr<const void> memory) {
  const std::lock_guard lock(mutex_);
  if (!graphs_.contains(capture.id)) {
    Kept kept;
    EXPERTD_CLIENT_ASSIGN(kept.graph, FollowGraph(cuda, capture.graph));
    // A program may capture for ever and release nothing. One entry stands for all ended graphs.
    if (std::has_single_bit(graphs_.size())) {
      std::set<std::shared_ptr<const void>> unused;
      std::erase_if(graphs_, [&](const auto& entry) {
        if (!entry.second.graph.expired()) return false;
        unused.insert(entry.second.memory.begin(), entry.second.memory.end());
        return true;
      });
      graphs_[UINT64_MAX].memory = std::move(unused);
    }
    graphs_[capture.id] = std::move(kept);
  }
  graphs_[capture.id].memory.insert(std::move(memory));
  return absl::OkStatus();
}

void GraphKeeper::Sweep() {
  if (owner_.forked()) return;     // CUDA does not survive fork(), and the lock may be held.
  std::map<uint64_t, Kept> ended;  // It is destroyed after the lock.
  const std::lock_guard lock(mutex_);
  for (auto entry = graphs_.begin(); entry != graphs_.end();) {
    const auto current = entry++;
    if (current->second.graph.expired()) ended.insert(graphs_.extract(current));
  }
}

}  // namespace api
}  // namespace expertd
