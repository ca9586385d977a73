#include "service/cache/fetcher.h"

#include <algorithm>

#include "service/base/status.h"
#include "service/engine/cost.h"

namespace expertd::service {
namespace {

// A token leaves the link idle for a few microseconds, so small images share one.
constexpr uint64_t kBatchBytes = 8 << 20;
// Enough to keep the link busy while this thread is elsewhere, or off its core for a while.
constexpr size_t kMostBatches = 8, kMostBulkBatches = 3;

}  // namespace

void Fetcher::Hasten(int32_t slot) {
  std::deque<Waiting>& bulk = waiting_[1];
  const auto found =
      std::ranges::find(bulk, slot, [](const auto& each) { return each.fetch.slot; });
  if (found == bulk.end()) return;
  if (found != bulk.begin()) std::prev(found)->ends_group |= found->ends_group;
  Add(found->fetch, /*bulk=*/false);
  bulk.erase(found);
}

absl::Status Fetcher::Start(std::deque<Waiting>& waiting) {
  if (batches_.empty()) first_began_ = Clock::now();
  Batch& batch = batches_.emplace_back();
  for (bool ends = false; !ends;) {
    const auto [fetch, ends_group] = waiting.front();
    waiting.pop_front();
    batch.slots.push_back(fetch.slot);
    EXPERTD_RETURN_IF_ERROR(
        stream_.Copy(slots_ + fetch.slot * image_bytes_, fetch.image, image_bytes_));
    ends = ends_group || waiting.empty() || batch.slots.size() * image_bytes_ >= kBatchBytes;
  }
  EXPERTD_ASSIGN_OR_RETURN(batch.token, stream_.Record());
  return absl::OkStatus();
}

absl::Status Fetcher::Advance(absl::FunctionRef<void(int32_t slot)> landed) {
  size_t count = 0;
  for (; !batches_.empty(); batches_.pop_front()) {
    EXPERTD_ASSIGN_OR_RETURN(const bool done, stream_.Wait(batches_.front().token, {}));
    if (!done) break;
    count += batches_.front().slots.size();
    std::ranges::for_each(batches_.front().slots, landed);
  }
  if (count > 0) {
    const Clock::time_point now = Clock::now();
    split_.NoteFetches(count, Seconds(now - first_began_).count());
    first_began_ = now;
    return absl::OkStatus();  // Granting what has landed comes first.
  }
  if (!waiting_[0].empty() && batches_.size() < kMostBatches) return Start(waiting_[0]);
  if (!waiting_[1].empty() && batches_.size() < kMostBulkBatches) return Start(waiting_[1]);
  return absl::OkStatus();
}

double Fetcher::Backlog(bool bulk) const {
  size_t ahead = waiting_[0].size() + (bulk ? waiting_[1].size() : 0);
  for (const Batch& batch : batches_) ahead += batch.slots.size();
  if (batches_.empty()) return ahead * split_.FetchSeconds();
  const double spent = std::min(Seconds(Clock::now() - first_began_).count(),
                                batches_.front().slots.size() * split_.FetchSeconds());
  return ahead * split_.FetchSeconds() - spent;
}

}  // namespace expertd::service
