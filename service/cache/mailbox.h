// The daemon's end of a mailbox: see kernels/abi/ops/cached_call.h.

#ifndef EXPERTD_SERVICE_CACHE_MAILBOX_H_
#define EXPERTD_SERVICE_CACHE_MAILBOX_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "kernels/layer/cached_call.h"
#include "service/base/file_descriptor.h"
#include "service/memory/lease.h"
#include "service/memory/region.h"

namespace expertd::service {

inline uint64_t LoadMark(uint64_t& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}
inline void StoreMark(uint64_t& word, uint64_t call, uint64_t count) {
  std::atomic_ref(word).store(Mark(call, count), std::memory_order_release);
}

// Safe to use from several threads. A frontend can write anything to its memory at any time.
class Mailbox {
 public:
  // A frontend's mailbox counts as one of its lease's rings, until it is destroyed.
  static absl::StatusOr<std::shared_ptr<Mailbox>> Create(const layer::CacheShape& shape,
                                                         Lease* lease = nullptr);
  ~Mailbox() { Close(); }

  const ExpertdMailbox& parts() const { return parts_; }
  ExpertdMailboxHead& head() const { return *parts_.head; }
  const Region& region() const { return *region_; }

  // The connection by which a frontend got the memory. Each end sees the other close it.
  void Attach(FileDescriptor connection);
  // This takes a system call.
  void CloseIfAbandoned();
  void Close();
  bool closed() const { return closed_ || LoadMark(head().closed) != EXPERTD_OPEN; }

  // Its caller is the GPU's queue, which runs nothing else while it waits.
  std::atomic<bool> blocks_queue = false;

 private:
  Mailbox(Allowance allowance, std::unique_ptr<Region> region, const ExpertdMailbox& parts)
      : allowance_(std::move(allowance)), region_(std::move(region)), parts_(parts) {}

  const Allowance allowance_;
  const std::unique_ptr<Region> region_;
  const ExpertdMailbox parts_;
  std::atomic<bool> closed_ = false;  // The word in the head is the frontend's to reopen.
  std::mutex mutex_;
  FileDescriptor connection_;  // Guarded by mutex_.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_MAILBOX_H_
