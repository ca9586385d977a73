#include "client/cpp/transport/ring_pool.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "client/cpp/base/interrupt.h"
#include "client/cpp/transport/ring.h"

namespace expertd {
inline namespace api {

RingPool::RingPool(const RingSource& source) : source_(source) {}

RingPool::~RingPool() = default;

void RingPool::Prime(absl::Duration timeout) {
  if (const absl::StatusOr<Ring*> ring = TakeNew(timeout); ring.ok()) {
    GiveBack(*ring, absl::OkStatus()).IgnoreError();
  }
}

Ring* RingPool::TakeSpare() {
  if (owner_.forked()) return nullptr;
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if_not(spare_.rbegin(), spare_.rend(), std::mem_fn(&Ring::busy));
  if (found == spare_.rend()) return nullptr;
  Ring* const ring = *found;
  spare_.erase(std::prev(found.base()));
  return ring;
}

absl::StatusOr<Ring*> RingPool::TakeNew(absl::Duration timeout) {
  if (owner_.forked()) return ForkedError();
  if (source_.socket_path.empty() || !source_.options.lease) {
    return absl::FailedPreconditionError("a ring needs a Unix socket address and a lease");
  }
  std::unique_lock lock(mutex_);
  if (closed_) return ClosedError();
  if (absl::Now() < refused_until_) return refusal_;
  lock.unlock();
  absl::StatusOr<std::unique_ptr<Ring>> ring = Ring::Open(source_, timeout);
  lock.lock();
  if (closed_) return ClosedError();
  if (ring.ok()) return rings_.emplace_back(*std::move(ring)).get();
  // A caller that has given up says nothing about the daemon.
  if (absl::IsDeadlineExceeded(ring.status()) || absl::IsCancelled(ring.status()))
    return ring.status();
  refused_until_ = absl::Now() + absl::Seconds(10);
  return refusal_ = ring.status();
}

absl::Status RingPool::GiveBack(Ring* ring, absl::Status status) {
  const std::lock_guard lock(mutex_);
  if (closed_ || absl::IsUnavailable(status)) {
    std::erase_if(rings_, [ring](const auto& owned) { return owned.get() == ring; });
  } else {
    spare_.push_back(ring);
  }
  if (closed_) return ClosedError();
  return status;
}

void RingPool::DropSparesLocked() {
  std::erase_if(rings_,
                [this](const auto& ring) { return std::ranges::count(spare_, ring.get()) > 0; });
  spare_.clear();
  refused_until_ = absl::InfinitePast();
}

void RingPool::DropSpares() {
  const std::lock_guard lock(mutex_);
  DropSparesLocked();
}

void RingPool::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  DropSparesLocked();
  for (const auto& ring : rings_) ring->Withdraw();
}

}  // namespace api
}  // namespace expertd
