// Watching rings for calls.

#ifndef EXPERTD_SERVICE_TRANSPORT_RING_RINGS_H_
#define EXPERTD_SERVICE_TRANSPORT_RING_RINGS_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "service/base/file_descriptor.h"
#include "service/engine/queue.h"
#include "service/transport/ring/wakeup.h"

namespace expertd::service {

class Ring;

class Rings;

using RingsByGpu = std::map<const Device*, Rings>;

// A device's own thread polls them, so that a call reaches the device with no hand-over.
class Rings final : public PollSource {
 public:
  // `all` is optional, and outlives this. A ring whose calls keep running on another of its GPUs
  // moves to that GPU's thread.
  absl::Status Open(RingsByGpu* all = nullptr);

  // From any thread. `key` is unique, and `socket` closes with the ring.
  void Add(uint64_t key, const std::shared_ptr<Ring>& ring, int socket);
  const Wakeup& wakeup() const { return wakeup_; }

  bool Poll() override;
  void Arm() override;
  void Disarm() override;
  int fd() const override { return epoll_.get(); }
  std::optional<Clock::duration> Nap() const override;
  bool silent() const override { return silent_; }

 private:
  struct Watched {
    uint64_t key;
    std::weak_ptr<Ring> ring;
    int socket;
    bool stream_ordered;
  };

  // Takes in new rings, empties the sockets, and drops the rings that have ended.
  void Tend();
  void SetAsleep(bool asleep);
  void MoveIfStray(Watched& watched);

  RingsByGpu* all_ = nullptr;
  FileDescriptor epoll_;
  Wakeup wakeup_;
  std::vector<Watched> watched_;
  Clock::time_point tended_;
  bool silent_ = false;       // Some are stream-ordered.
  bool roused_ = false;       // One of those has rung, so a call is on its way.
  Clock::time_point called_;  // About when a call last came.

  std::mutex mutex_;
  std::vector<Watched> added_;  // Guarded by mutex_.
  std::atomic<bool> any_added_ = false;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_RING_RINGS_H_
