#include "service/engine/replays.h"

#include <algorithm>

namespace expertd::service {
namespace {

// Making a graph takes as long as it saves in some dozens of launches.
constexpr uint32_t kLaunchesFirst = 16;
constexpr size_t kMaxReplays = 4096;

// A copy from memory that is not pinned cannot be captured.
bool IsStaged(const Part* part) { return !part->staged().empty(); }

}  // namespace

const Replays::Replay* Replays::Find(const std::shared_ptr<Job>& job) const {
  const auto found = replays_.find(job.get());
  if (found == replays_.end() || found->second.job.expired()) return nullptr;
  return found->second.graph == nullptr ? nullptr : &found->second;
}

void Replays::Count(const std::shared_ptr<Job>& job, size_t stages,
                    absl::FunctionRef<Graph()> make) {
  if (++job->plain_launches % kLaunchesFirst != 0 || std::ranges::any_of(job->parts(), IsStaged)) {
    return;
  }
  if (++counted_ > replays_.size() / 8) {
    counted_ = 0;
    absl::erase_if(replays_, [](const auto& entry) { return entry.second.job.expired(); });
  }
  if (replays_.size() >= kMaxReplays) return;
  Replay& replay = replays_[job.get()];
  if (replay.job.expired()) replay = {job, make(), stages};
}

}  // namespace expertd::service
