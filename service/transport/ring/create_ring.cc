// The CreateRing RPC.

#include <memory>
#include <utility>

#include "service/base/descriptors.h"
#include "service/handlers/handlers.h"
#include "service/transport/ring/ring.h"
#include "service/transport/ring/rings.h"

namespace expertd::service {
namespace {

constexpr int64_t kMaxRingBytes = 4 << 20;

}  // namespace

absl::Status Handle(const v1::CreateRingRequest& request, v1::CreateRingResponse& response,
                    Daemon& daemon, Lease& lease) {
  v1::RingLayout layout = {request.cells(), request.entries(), request.message_bytes()};
  ops::Checker check;
  check.Range("cells", layout.cells, 1, kMaxRingBytes / kLeastMessageBytes);
  check.Range("entries", layout.entries, 1, kMaxRingBytes / kLeastMessageBytes);
  check.Range("message_bytes", layout.message_bytes, kLeastMessageBytes, kMaxRingBytes / 4);
  check.Require(layout.message_bytes % 64 == 0, "message_bytes is ", layout.message_bytes,
                ", but must be a multiple of 64");
  check.Require(!request.stream_ordered() || layout.cells == 1, "cells is ", layout.cells,
                ", but a stream-ordered ring has 1");
  if (check.ok()) check.Range("the ring's size in bytes", layout.bytes(), 0, kMaxRingBytes);
  EXPERTD_RETURN_IF_ERROR(check.status());

  EXPERTD_ASSIGN_OR_RETURN(Allowance allowance, lease.ReserveRing(layout.bytes()));
  EXPERTD_ASSIGN_OR_RETURN(const std::shared_ptr<Region> memory,
                           Region::OnHost(layout.bytes(), "expertd-ring"));
  EXPERTD_RETURN_IF_ERROR(CheckOutsideReserve(memory->fd()));
  EXPERTD_ASSIGN_OR_RETURN(layout.base, memory->Locate("the ring", 0, layout.bytes()));
  auto made = std::make_unique<Ring>(daemon, lease, daemon.rings->wakeup(), layout, memory);
  if (request.stream_ordered()) made->MakeStreamOrdered();
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t handle, lease.Add(std::move(made), std::move(allowance)));
  EXPERTD_ASSIGN_OR_RETURN(const std::weak_ptr<Ring> owned, lease.Find<Ring>("ring", handle));
  const auto adopt = [&rings = *daemon.rings, owned, handle](FileDescriptor socket) {
    const std::shared_ptr<Ring> ring = owned.lock();
    if (ring == nullptr) return;
    const int fd = socket.get();
    ring->Connect(handle, std::move(socket));
    rings.Add(handle, ring, fd);
  };
  // A client that gave up on this call has no other way to free the ring.
  const auto lapse = [owner = lease.weak_from_this(), handle] {
    if (const auto alive = owner.lock()) alive->Release<Ring>("ring", handle).IgnoreError();
  };
  response.set_ticket(daemon.tickets.Issue({memory, memory->fd(), adopt, lapse}));
  response.set_mapped_bytes(memory->mapped_bytes());
  response.set_spin_us(daemon.spin.count());
  return absl::OkStatus();
}

}  // namespace expertd::service
