// The client's side of one ring. proto/expertd/v1/ring.h gives the protocol.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_RING_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_RING_H_

#include <chrono>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/transport/mapping.h"
#include "client/cpp/transport/ring_source.h"
#include "common/spinner.h"
#include "expertd/v1/execute.pb.h"
#include "proto/expertd/v1/ring.h"

namespace expertd {
inline namespace api {

// What a client has of any ring.
struct RingEnds {
  v1::RingLayout layout = {};
  std::unique_ptr<Mapping> memory;
  std::unique_ptr<UnsharedFd> socket;
  std::chrono::microseconds spin{};

  void Wake() const;
};

enum class RingKind { kPlain, kStreamOrdered };

absl::StatusOr<RingEnds> OpenRing(const RingSource& source, v1::RingLayout sizes, RingKind kind,
                                  absl::Duration timeout);

// It has one cell, and one user at a time.
class Ring {
 public:
  static constexpr uint32_t kMessageBytes = 64 << 10;

  static absl::StatusOr<std::unique_ptr<Ring>> Open(const RingSource& source,
                                                    absl::Duration timeout);

  // The request's ByteSizeLong has been called, and is at most kMessageBytes.
  absl::Status Call(const v1::ExecuteRequest& request, RingSource::Message* response,
                    absl::Duration timeout);
  // Whether the daemon has yet to answer a call that was given up.
  bool busy() const { return v1::RingCell::IsCall(ends_.layout.cell(0).state); }
  // From any thread: keeps the ring's call from starting.
  void Withdraw() const { ends_.layout.cell(0).withdrawn = 1; }

 private:
  using Clock = Spinner::Clock;

  Ring(const RingSource& source, RingEnds ends)
      : source_(source), ends_(std::move(ends)), spinner_(ends_.spin) {}

  // Returns the cell's state once it is answered.
  absl::StatusOr<uint32_t> Wait(absl::Duration timeout);
  // After Withdraw: returns once the call can write no more.
  void AwaitStop() const;
  // False if the ring has ended.
  bool Sleep(absl::Duration most) const;
  absl::Status Ended() const;

  const RingSource& source_;
  const RingEnds ends_;
  Spinner spinner_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_RING_H_
