// Copies experts from host memory to the cache's slots. It keeps few copies ahead of the link, so
// that a decode step's can overtake a prefill's. It runs no kernel and makes no small copy: without
// MPS, those would wait for the time slice of a frontend that is itself waiting.

#ifndef EXPERTD_SERVICE_CACHE_FETCHER_H_
#define EXPERTD_SERVICE_CACHE_FETCHER_H_

#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "service/cache/split.h"
#include "service/device/device.h"
#include "service/scheduler/job.h"

namespace expertd::service {

// One thread at a time may use it.
class Fetcher {
 public:
  struct Fetch {
    int32_t slot;
    const char* image;  // Pinned.
  };

  // It tells `split` what its copies take.
  Fetcher(Stream stream, char* slots, uint64_t image_bytes, Split& split)
      : stream_(std::move(stream)), slots_(slots), image_bytes_(image_bytes), split_(split) {}

  // A bulk call's fetches wait for all others.
  void Add(Fetch fetch, bool bulk) { waiting_[bulk].push_back({fetch}); }
  // Someone waits for the last one that was added, so later ones are not to delay its report.
  void EndGroup(bool bulk) {
    if (!waiting_[bulk].empty()) waiting_[bulk].back().ends_group = true;
  }
  // If the slot's fetch waits among the bulk ones, it no longer does.
  void Hasten(int32_t slot);

  // Reports the fetches that have landed, and starts more.
  absl::Status Advance(absl::FunctionRef<void(int32_t slot)> landed);

  bool idle() const { return batches_.empty() && waiting_[0].empty() && waiting_[1].empty(); }
  // Since when the link has been at its present copies, if it has any.
  std::optional<Clock::time_point> copying_since() const {
    return batches_.empty() ? std::nullopt : std::optional(first_began_);
  }
  // In seconds, before a fetch that was added now would begin.
  double Backlog(bool bulk) const;

 private:
  struct Waiting {
    Fetch fetch;
    bool ends_group = false;
  };
  // Copies that are enqueued, and end with one token.
  struct Batch {
    std::vector<int32_t> slots;
    uint64_t token = 0;
  };

  absl::Status Start(std::deque<Waiting>& waiting);

  Stream stream_;
  char* const slots_;
  const uint64_t image_bytes_;
  Split& split_;
  std::array<std::deque<Waiting>, 2> waiting_;  // By `bulk`.
  std::deque<Batch> batches_;
  Clock::time_point first_began_;  // When the link came to the first of those.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_FETCHER_H_
