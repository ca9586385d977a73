#include "service/memory/region.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "kernels/abi/base/support.h"
#include "service/base/host_memory.h"
#include "service/base/size_text.h"
#include "service/base/status.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

std::atomic<bool> punching = true;

absl::Status CopyThroughHost(Address to, Address from, uint64_t bytes) {
  const uint64_t chunk = std::min<uint64_t>(bytes, 16 << 20);
  EXPERTD_ASSIGN_OR_RETURN(const HostPages pages, AllocateHostPages("the copy", chunk));
  const Address host = {nullptr, pages.get()};
  for (uint64_t done = 0; done < bytes; done += chunk) {
    const uint64_t count = std::min(chunk, bytes - done);
    EXPERTD_RETURN_IF_ERROR(CopyBytes(host, {from.device, from.data + done}, count));
    EXPERTD_RETURN_IF_ERROR(CopyBytes({to.device, to.data + done}, host, count));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Region>> Region::OnHost(uint64_t bytes, const char* label) {
  std::unique_ptr<Region> region(new Region);
  region->bytes_ = bytes;
  EXPERTD_RETURN_IF_ERROR(
      TakeHostMemory("the region", bytes, [&] { return region->MapMemfd(label); }));
  return region;
}

absl::Status Region::MapMemfd(const char* label) {
  mapped_bytes_ = RoundUp(bytes_, sysconf(_SC_PAGESIZE));
  memfd_ = FileDescriptor(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!memfd_.valid() || fallocate(fd(), 0, 0, mapped_bytes_) != 0 ||
      fcntl(fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot reserve ", SizeText(bytes_)));
  }
  void* const data =
      mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd(), 0);
  if (data == MAP_FAILED) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", SizeText(bytes_)));
  }
  data_ = static_cast<char*>(data);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Region>> Region::OnDevice(Device& device, uint64_t bytes,
                                                         AllocateOptions options) {
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t free, device.FreeBytes());
  if (bytes > free) {
    return absl::ResourceExhaustedError(absl::StrCat("the region needs ", SizeText(bytes), ", but ",
                                                     device.name(), " has ", SizeText(free),
                                                     " free"));
  }
  std::unique_ptr<Region> region(new Region);
  region->device_ = &device;
  EXPERTD_ASSIGN_OR_RETURN(region->buffer_, device.Allocate(bytes, options));
  region->data_ = region->buffer_.data();
  region->bytes_ = bytes;
  region->mapped_bytes_ = region->buffer_.bytes();
  // Zero the padding too, as a client that maps the region can read it.
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, device.CreateStream());
  EXPERTD_RETURN_IF_ERROR(stream.Fill(region->data_, 0, region->mapped_bytes_));
  EXPERTD_RETURN_IF_ERROR(stream.Synchronize());
  return region;
}

Region::~Region() {
  if (device_ != nullptr || data_ == nullptr) return;
  pinnings_.clear();  // Pages that are still pinned could not be freed.
  munmap(data_, mapped_bytes_);
  if (lingering_ != nullptr) {
    lingering_->Add(std::move(memfd_), std::move(lingering_bytes_));
  } else if (punching && memfd_.valid()) {
    fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, left_bytes_, mapped_bytes_);
  }
}

void Region::LetPagesLinger(LingeringPages& lingering, Charge bytes) {
  lingering_ = &lingering;
  lingering_bytes_ = std::move(bytes);
}

void Region::LeavePagesToClients() { punching = false; }

void Region::LeaveFirstPageToClient() { left_bytes_ = sysconf(_SC_PAGESIZE); }

absl::StatusOr<char*> Region::Locate(absl::string_view what, uint64_t offset,
                                     uint64_t bytes) const {
  if (offset > bytes_ || bytes > bytes_ - offset) {
    return absl::InvalidArgumentError(absl::StrCat(what, " spans ", bytes, " bytes at offset ",
                                                   offset, ", but its region has ", bytes_));
  }
  return data_ + offset;
}

bool Region::WantsPinning(Device& user) const {
  if (device_ != nullptr || user.is_host()) return false;
  const std::lock_guard lock(mutex_);
  return !pinnings_.contains(&user);
}

void Region::PinFor(Device& user) {
  if (!WantsPinning(user)) return;
  const std::lock_guard one_at_a_time(pinning_);
  if (!WantsPinning(user)) return;
  absl::StatusOr<Pinning> pinning = user.Pin(data_, mapped_bytes_);
  if (!pinning.ok()) {
    spdlog::warn("{}: a region of {} bytes stays unpinned: {}", user.name(), bytes_,
                 std::string(pinning.status().message()));
  }
  const std::lock_guard lock(mutex_);
  pinnings_[&user] = std::move(pinning).value_or(nullptr);
}

absl::Status CopyBytes(Address to, Address from, uint64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  Device* const device = to.device != nullptr ? to.device : from.device;
  if (device == nullptr) {
    std::memcpy(to.data, from.data, bytes);
    return absl::OkStatus();
  }
  if (from.device != nullptr && from.device != device) return CopyThroughHost(to, from, bytes);
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, device->CreateStream());
  EXPERTD_RETURN_IF_ERROR(stream.Copy(to.data, from.data, bytes));
  return stream.Synchronize();
}

}  // namespace expertd::service
