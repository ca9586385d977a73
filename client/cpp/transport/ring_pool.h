// A ring for each thread that is calling.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_RING_POOL_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_RING_POOL_H_

#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/transport/ring_source.h"

namespace expertd {
inline namespace api {

class Ring;

// Thread-safe.
class RingPool {
 public:
  explicit RingPool(const RingSource& source);
  ~RingPool();

  // Opens the first ring, if the connection can have one.
  void Prime(absl::Duration timeout);

  // A ring that is open already, or null.
  Ring* TakeSpare();
  // Opens another ring. After a failure it gives the same answer for a while, without asking again.
  absl::StatusOr<Ring*> TakeNew(absl::Duration timeout);
  // Returns what the caller should report: `status`, unless the pool was closed meanwhile.
  absl::Status GiveBack(Ring* ring, absl::Status status);

  // Call it when the lease is replaced, as the old one's rings have ended.
  void DropSpares();
  void Close();

 private:
  void DropSparesLocked();

  const RingSource& source_;
  const ProcessMark owner_;
  std::mutex mutex_;
  bool closed_ = false;
  std::vector<std::unique_ptr<Ring>> rings_;
  std::vector<Ring*> spare_;
  absl::Status refusal_;
  absl::Time refused_until_ = absl::InfinitePast();
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_RING_POOL_H_
