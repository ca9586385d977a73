#include "client/cpp/transport/ring.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "client/cpp/base/interrupt.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/transport/in_place.h"
#include "client/cpp/wire/protocol.h"

namespace expertd {
inline namespace api {

void RingEnds::Wake() const { send(socket->get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

absl::StatusOr<RingEnds> OpenRing(const RingSource& source, v1::RingLayout sizes, RingKind kind,
                                  absl::Duration timeout) {
  v1::CreateRingRequest request;
  request.set_cells(sizes.cells);
  request.set_entries(sizes.entries);
  request.set_message_bytes(sizes.message_bytes);
  request.set_stream_ordered(kind == RingKind::kStreamOrdered);
  v1::CreateRingResponse response;
  EXPERTD_CLIENT_TRY(source.create(request, &response, timeout));
  absl::StatusOr<Redeemed> redeemed =
      RedeemTicket(source.socket_path, response.ticket(), {absl::Now() + timeout, source.closed});
  if (!redeemed.ok()) return redeemed.status();
  RingEnds ends = {.layout = sizes,
                   .socket = std::move(redeemed->socket),
                   .spin = std::chrono::microseconds(response.spin_us())};
  EXPERTD_CLIENT_ASSIGN(ends.memory, MapHost(redeemed->memory->get(), response.mapped_bytes()));
  ends.layout.base = static_cast<char*>(ends.memory->data());
  return ends;
}

absl::StatusOr<std::unique_ptr<Ring>> Ring::Open(const RingSource& source, absl::Duration timeout) {
  const v1::RingLayout sizes = {.cells = 1, .entries = 1, .message_bytes = kMessageBytes};
  absl::StatusOr<RingEnds> ends = OpenRing(source, sizes, RingKind::kPlain, timeout);
  if (!ends.ok()) return ends.status();
  return std::unique_ptr<Ring>(new Ring(source, *std::move(ends)));
}

absl::Status Ring::Call(const v1::ExecuteRequest& request, RingSource::Message* response,
                        absl::Duration timeout) {
  v1::RingEntry& entry = ends_.layout.entry(0);
  v1::RingCell& cell = ends_.layout.cell(0);
  request.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(entry.request()));
  entry.request_bytes.store(request.GetCachedSize(), std::memory_order_relaxed);
  cell.withdrawn.store(0, std::memory_order_relaxed);
  cell.state = 1;
  if (ends_.layout.header().daemon_asleep != 0) ends_.Wake();

  const absl::StatusOr<uint32_t> state = Wait(timeout);
  if (!state.ok()) {
    Withdraw();
    if (WritesInPlace(request)) AwaitStop();
    return state.status();
  }
  const uint32_t bytes = *state - v1::RingCell::kAnswered;
  if (bytes == 0) return absl::OkStatus();
  const bool parsed = bytes <= kMessageBytes && response->ParseFromArray(cell.reply(), bytes);
  // Had the ring ended, a part of what was read might be zeros.
  pollfd end = {ends_.socket->get(), POLLRDHUP};
  if (poll(&end, 1, 0) > 0) return Ended();
  return parsed ? absl::OkStatus() : absl::InternalError("the reply in the ring cannot be parsed");
}

absl::StatusOr<uint32_t> Ring::Wait(absl::Duration timeout) {
  v1::RingCell& cell = ends_.layout.cell(0);
  const Clock::time_point began = Clock::now();
  spinner_.Reset();
  for (bool open = true;;) {
    const uint32_t state = cell.state;
    if (state >= v1::RingCell::kAnswered) return state;
    if (state == 0 || !open) return Ended();
    const absl::Duration left = timeout - absl::FromChrono(Clock::now() - began);
    if (left <= absl::ZeroDuration()) {
      return NoAnswer(absl::StatusCode::kDeadlineExceeded, source_.options.address,
                      "the deadline passed");
    }
    if (spinner_.Spin()) continue;
    if (source_.closed) return ClosedError();
    EXPERTD_CLIENT_TRY(CheckInterrupt());
    open = Sleep(std::min(left, absl::FromChrono(kWaitSlice)));
  }
}

void Ring::AwaitStop() const {
  // The daemon keeps the socket open while it runs a call, even if the lease has ended.
  while (ends_.layout.header().running != 0 && Sleep(absl::FromChrono(kWaitSlice))) {
  }
}

bool Ring::Sleep(absl::Duration most) const {
  ends_.layout.header().client_asleep = 1;
  pollfd bell = {ends_.socket->get(), POLLIN | POLLRDHUP};
  if (busy()) {
    const timespec limit = absl::ToTimespec(most);
    ppoll(&bell, 1, &limit, nullptr);
  }
  ends_.layout.header().client_asleep = 0;
  if (char rung = 0; bell.revents == POLLIN) recv(ends_.socket->get(), &rung, 1, MSG_DONTWAIT);
  return (bell.revents & ~POLLIN) == 0;
}

absl::Status Ring::Ended() const {
  return NoAnswer(absl::StatusCode::kUnavailable, source_.options.address, "the ring has ended");
}

}  // namespace api
}  // namespace expertd
