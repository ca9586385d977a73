#include "service/transport/ring/rings.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "service/transport/ring/ring.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

constexpr uint64_t kWakeupKey = 0;
// A thread that never sleeps must still learn of clients that have gone.
constexpr std::chrono::milliseconds kTendEvery{2};

// A nap delays a call by a small part of the pause before it.
constexpr int kPausesToNap = 16;
constexpr Clock::duration kShortestNap = std::chrono::microseconds(50);
constexpr Clock::duration kLongestNap = std::chrono::milliseconds(8);

bool Watch(int epoll, int fd, uint64_t key) {
  epoll_event event = {.events = EPOLLIN | EPOLLRDHUP, .data = {.u64 = key}};
  return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

}  // namespace

absl::Status Rings::Open(RingsByGpu* all) {
  all_ = all;
  epoll_ = FileDescriptor(epoll_create1(EPOLL_CLOEXEC));
  wakeup_.event = FileDescriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (Watch(epoll_.get(), wakeup_.event.get(), kWakeupKey)) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot watch rings");
}

void Rings::Add(uint64_t key, const std::shared_ptr<Ring>& ring, int socket) {
  {
    const std::lock_guard lock(mutex_);
    added_.push_back({key, ring, socket, ring->stream_ordered()});
    any_added_ = true;
  }
  wakeup_.Send();
}

bool Rings::Poll() {
  if (any_added_ || (!watched_.empty() && Clock::now() - tended_ > kTendEvery)) Tend();
  bool started = std::exchange(roused_, false);
  for (const Watched& watched : watched_) {
    if (const std::shared_ptr<Ring> ring = watched.ring.lock()) started |= Ring::Poll(ring);
  }
  if (started) called_ = tended_;
  return started;
}

std::optional<Clock::duration> Rings::Nap() const {
  if (!silent_) return std::nullopt;
  return std::clamp((Clock::now() - called_) / kPausesToNap, kShortestNap, kLongestNap);
}

void Rings::Arm() {
  Tend();
  SetAsleep(true);
}

void Rings::Disarm() {
  SetAsleep(false);
  tended_ = Clock::now();  // Serve the call that woke the thread before any tending.
}

void Rings::SetAsleep(bool asleep) {
  wakeup_.armed = asleep;
  for (const Watched& watched : watched_) {
    if (const std::shared_ptr<Ring> ring = watched.ring.lock()) ring->SetAsleep(asleep);
  }
}

void Rings::MoveIfStray(Watched& watched) {
  const std::shared_ptr<Ring> ring = watched.ring.lock();
  const Device* const gpu = ring == nullptr || all_ == nullptr ? nullptr : ring->usual_gpu();
  if (gpu == nullptr || &all_->at(gpu) == this) return;
  spdlog::debug("a ring moves to the thread of {}", gpu->name());
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, watched.socket, nullptr);
  watched.ring.reset();
  Rings& others = all_->at(gpu);
  ring->MoveTo(others.wakeup());
  others.Add(watched.key, ring, watched.socket);
}

void Rings::Tend() {
  tended_ = Clock::now();
  epoll_event events[64];
  const int count = epoll_wait(epoll_.get(), events, std::size(events), 0);
  for (const epoll_event& event : absl::MakeSpan(events, std::max(count, 0))) {
    const uint64_t key = event.data.u64;
    if (eventfd_t rung = 0; key == kWakeupKey) eventfd_read(wakeup_.event.get(), &rung);
    const auto watched = std::ranges::find(watched_, key, &Watched::key);
    const std::shared_ptr<Ring> ring = watched == watched_.end() ? nullptr : watched->ring.lock();
    if (ring == nullptr) continue;
    if (event.events == EPOLLIN) {
      ring->DrainSocket();
      roused_ |= watched->stream_ordered;
      continue;
    }
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, watched->socket, nullptr);
    watched->ring.reset();
    ring->HangUp();
  }
  for (Watched& watched : watched_) MoveIfStray(watched);
  std::erase_if(watched_, [](const Watched& watched) { return watched.ring.expired(); });
  silent_ = std::ranges::any_of(watched_, &Watched::stream_ordered);

  // Look for new rings after emptying the eventfd, so that a later one signals it again.
  if (!any_added_) return;
  std::unique_lock lock(mutex_);
  any_added_ = false;
  const std::vector<Watched> added = std::exchange(added_, {});
  lock.unlock();
  for (const Watched& watched : added) {
    const std::shared_ptr<Ring> ring = watched.ring.lock();
    if (ring == nullptr) continue;
    ring->SetAsleep(wakeup_.armed);
    silent_ |= watched.stream_ordered;
    roused_ |= watched.stream_ordered;
    Watch(epoll_.get(), watched.socket, watched.key) ? watched_.push_back(watched) : ring->HangUp();
  }
}

}  // namespace expertd::service
