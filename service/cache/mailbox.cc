#include "service/cache/mailbox.h"

#include <poll.h>

#include <utility>

#include "service/base/descriptors.h"
#include "service/base/status.h"

namespace expertd::service {

absl::StatusOr<std::shared_ptr<Mailbox>> Mailbox::Create(const layer::CacheShape& shape,
                                                         Lease* lease) {
  BumpAllocator counter(nullptr);
  layer::LayOutMailbox(shape, counter);
  Allowance allowance;
  if (lease != nullptr) {
    EXPERTD_ASSIGN_OR_RETURN(allowance, lease->ReserveRing(counter.bytes()));
  }
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Region> region,
                           Region::OnHost(counter.bytes(), "expertd-mailbox"));
  if (lease != nullptr) EXPERTD_RETURN_IF_ERROR(CheckOutsideReserve(region->fd()));
  region->LeaveFirstPageToClient();  // So that it stays closed.
  EXPERTD_ASSIGN_OR_RETURN(char* const memory, region->Locate("the mailbox", 0, counter.bytes()));
  BumpAllocator parts(memory);
  return std::shared_ptr<Mailbox>(
      new Mailbox(std::move(allowance), std::move(region), layer::LayOutMailbox(shape, parts)));
}

void Mailbox::Attach(FileDescriptor connection) {
  const std::lock_guard lock(mutex_);
  connection_ = std::move(connection);
}

void Mailbox::CloseIfAbandoned() {
  const std::lock_guard lock(mutex_);
  if (pollfd end = {connection_.get(), POLLRDHUP}; poll(&end, 1, 0) > 0) Close();
}

void Mailbox::Close() {
  closed_ = true;
  uint64_t open = EXPERTD_OPEN;
  std::atomic_ref(head().closed).compare_exchange_strong(open, EXPERTD_DAEMON_GONE);
}

}  // namespace expertd::service
