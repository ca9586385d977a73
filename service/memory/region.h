// Memory that the daemon owns and a client can name or map.

#ifndef EXPERTD_SERVICE_MEMORY_REGION_H_
#define EXPERTD_SERVICE_MEMORY_REGION_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "service/base/file_descriptor.h"
#include "service/device/device.h"
#include "service/memory/lingering_pages.h"

namespace expertd::service {

// Making and destroying one may block for long. Safe to use from several threads.
class Region {
 public:
  // Zeros, with every page reserved: a sealed memfd, which /proc shows under `label`.
  static absl::StatusOr<std::unique_ptr<Region>> OnHost(uint64_t bytes,
                                                        const char* label = "expertd-region");
  // Zeros, in the memory of a device that is not the host.
  static absl::StatusOr<std::unique_ptr<Region>> OnDevice(Device& device, uint64_t bytes,
                                                          AllocateOptions options);
  ~Region();

  // For a host region that no client will map.
  void CloseDescriptor() { memfd_ = FileDescriptor(); }
  // For a region that holds a client's tensors: its pages, and the charge for them, last as long as
  // any process maps them.
  void LetPagesLinger(LingeringPages& lingering, Charge bytes);

  // A ring's region normally turns to zeros when it is destroyed. After this call its pages last
  // while mapped, as the clients of a stopping daemon may yet read their last replies.
  static void LeavePagesToClients();
  // Keeps this region's first page for as long as the client maps it, even if the daemon is not
  // stopping.
  void LeaveFirstPageToClient();

  Device* device() const { return device_; }  // Null for host memory.
  uint64_t bytes() const { return bytes_; }
  uint64_t mapped_bytes() const { return mapped_bytes_; }
  // Borrowed; -1 for memory that was not exported.
  int fd() const { return device_ == nullptr ? memfd_.get() : buffer_.fd(); }

  // The address of `bytes` bytes at `offset`, or an error that names `what`.
  absl::StatusOr<char*> Locate(absl::string_view what, uint64_t offset, uint64_t bytes) const;

  // Whether this is host memory that `user` would copy faster after PinFor. Never blocks for long.
  bool WantsPinning(Device& user) const;
  // Pins the region for `user`, with one attempt for each device. If it fails, copies still work.
  void PinFor(Device& user);

 private:
  Region() = default;
  absl::Status MapMemfd(const char* label);

  Device* device_ = nullptr;
  char* data_ = nullptr;
  uint64_t bytes_ = 0;
  uint64_t mapped_bytes_ = 0;
  uint64_t left_bytes_ = 0;
  Buffer buffer_;
  FileDescriptor memfd_;
  LingeringPages* lingering_ = nullptr;
  Charge lingering_bytes_;

  std::mutex pinning_;  // Held while pinning; taken before mutex_.
  mutable std::mutex mutex_;
  std::map<Device*, Pinning> pinnings_;  // Guarded by mutex_.
};

struct Address {
  Device* device;  // Null for host memory.
  char* data;
};

// Copies between any two places, through the host if they are on different devices. Blocks until
// done.
absl::Status CopyBytes(Address to, Address from, uint64_t bytes);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MEMORY_REGION_H_
