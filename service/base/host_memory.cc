#include "service/base/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "service/base/cgroups.h"
#include "service/base/size_text.h"
#include "service/base/spare_buffers.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kUnlimited = std::numeric_limits<uint64_t>::max();
// Left for the daemon's own heap and for page tables.
constexpr uint64_t kKeptBack = uint64_t{64} << 20;

struct CgroupFiles {
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};
constexpr CgroupFiles kCgroupV1 = {"memory.limit_in_bytes", "memory.usage_in_bytes",
                                   "total_active_file", "total_inactive_file"};
constexpr CgroupFiles kCgroupV2 = {"memory.max", "memory.current", "active_file", "inactive_file"};

uint64_t Less(uint64_t amount, uint64_t part) { return amount - std::min(amount, part); }

// The number after the word `key`, or without a key the one that opens the file.
std::optional<uint64_t> ReadNumber(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

uint64_t Headroom(const fs::path& folder, const CgroupFiles& files) {
  const std::optional<uint64_t> limit = ReadNumber(folder / files.limit);
  if (!limit) return kUnlimited;
  const uint64_t cache = ReadNumber(folder / "memory.stat", files.active_cache).value_or(0) +
                         ReadNumber(folder / "memory.stat", files.inactive_cache).value_or(0);
  return Less(*limit, Less(ReadNumber(folder / files.usage).value_or(0), cache));
}

}  // namespace

uint64_t AvailableHostBytes(const fs::path& root) {
  const std::optional<uint64_t> kib = ReadNumber(root / "proc/meminfo", "MemAvailable:");
  uint64_t available = kib ? *kib * 1024 : kUnlimited;
  for (const Cgroup& cgroup : EnclosingCgroups("memory", root))
    available = std::min(available, Headroom(cgroup.folder, cgroup.v1 ? kCgroupV1 : kCgroupV2));
  return available;
}

absl::Status TakeHostMemory(absl::string_view what, uint64_t bytes,
                            absl::FunctionRef<absl::Status()> take) {
  static std::atomic<uint64_t> being_taken = 0;
  uint64_t available = Less(AvailableHostBytes(), kKeptBack);
  uint64_t others = being_taken;
  if (bytes > Less(available, others) && FreeSpareBuffers()) {
    available = Less(AvailableHostBytes(), kKeptBack);
  }
  do {
    if (bytes > Less(available, others)) {
      return absl::ResourceExhaustedError(
          absl::StrCat(what, " needs ", SizeText(bytes), " of host memory, but ",
                       SizeText(Less(available, others)), " is available"));
    }
  } while (!being_taken.compare_exchange_weak(others, others + bytes));
  const absl::Cleanup taken = [bytes] { being_taken -= bytes; };
  return take();
}

absl::StatusOr<HostPages> AllocateHostPages(absl::string_view what, uint64_t bytes) {
  HostPages pages;
  EXPERTD_RETURN_IF_ERROR(TakeHostMemory(what, bytes, [&] {
    void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", what));
    pages = {static_cast<char*>(data), [bytes](char* mapped) { munmap(mapped, bytes); }};
    return absl::OkStatus();
  }));
  return pages;
}

}  // namespace expertd::service
