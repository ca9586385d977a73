#include "service/handlers/inline_memory.h"

#include <atomic>
#include <bit>
#include <utility>

#include "common/bulk.h"
#include "kernels/abi/base/support.h"
#include "service/base/host_memory.h"
#include "service/base/spare_buffers.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

// The limits on calls bound messages this small well enough.
constexpr uint64_t kUncountedBytes = 4 << 10;
// Asking the kernel takes as long as a small call. So much in flight fits in what the host keeps
// back, and beyond that it is asked once for every few MiB.
constexpr uint64_t kUnaskedBytes = 16 << 20;
constexpr uint64_t kAskEveryBytes = 4 << 20;

std::atomic<uint64_t> bytes_admitted = 0;

absl::StatusOr<SpareBuffer> BufferWithRoom(absl::string_view what, uint64_t bytes, uint64_t owner) {
  SpareBuffer buffer = TakeSpareBuffer(bytes, owner);
  if (buffer.bytes != nullptr) return buffer;
  buffer.bytes = std::make_unique<std::string>();
  // Rounded up, so that it also suits calls that are a little longer.
  const uint64_t capacity = RoundUp(bytes, std::bit_floor(bytes) / 8);
  EXPERTD_RETURN_IF_ERROR(TakeHostMemory(what, capacity, [&] {
    buffer.bytes->reserve(capacity);
    v1::AskForHugePages(buffer.bytes->data(), capacity);
    buffer.bytes->resize(capacity);
    return absl::OkStatus();
  }));
  return buffer;
}

}  // namespace

absl::StatusOr<Charge> AdmitInline(const Daemon& daemon, Lease& lease, absl::string_view what,
                                   uint64_t bytes) {
  if (bytes <= kUncountedBytes) return Charge();
  EXPERTD_ASSIGN_OR_RETURN(Charge charge, lease.Take(Resource::kInline, bytes));
  bytes_admitted += bytes;
  static std::atomic<uint64_t> since_asking = 0;
  if (daemon.leases.total().used(Resource::kInline) <= kUnaskedBytes) return charge;
  if (since_asking.fetch_add(bytes) + bytes < kAskEveryBytes) return charge;
  EXPERTD_RETURN_IF_ERROR(TakeHostMemory(what, bytes, absl::OkStatus));
  since_asking = 0;
  return charge;
}

uint64_t InlineBytesAdmitted() { return bytes_admitted; }

absl::StatusOr<std::unique_ptr<std::string>> NewInlineBuffer(absl::string_view what, uint64_t bytes,
                                                             uint64_t heir) {
  if (bytes < v1::kBulkBytes) return std::make_unique<std::string>(bytes, '\0');
  EXPERTD_ASSIGN_OR_RETURN(SpareBuffer buffer, BufferWithRoom(what, bytes, heir));
  if (heir == 0 || buffer.owner != heir) buffer.bytes->clear();
  buffer.bytes->resize(bytes);
  return std::move(buffer.bytes);
}

absl::StatusOr<std::unique_ptr<std::string>> NewUnsetInlineBuffer(absl::string_view what,
                                                                  uint64_t bytes, uint64_t owner) {
  EXPERTD_ASSIGN_OR_RETURN(SpareBuffer buffer, BufferWithRoom(what, bytes, owner));
  buffer.bytes->resize(bytes);
  return std::move(buffer.bytes);
}

void RecycleInlineBuffer(std::unique_ptr<std::string> buffer, uint64_t owner) {
  if (buffer == nullptr || buffer->size() < v1::kBulkBytes) return;
  KeepSpareBuffer({std::move(buffer), owner});
}

}  // namespace expertd::service
