#include "kernels/cpu/runtime/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "kernels/abi/base/support.h"
#include "kernels/cpu/runtime/host.h"

namespace expertd::cpu {

void Unmap::operator()(void* data) const { munmap(data, bytes); }

ExpertdCode MapPages(uint64_t bytes, Pages* pages, ExpertdError* error) {
  if (const uint64_t free = ReadHostMemory().free_bytes; bytes > free) {
    return Fail(error, EXPERTD_RESOURCE_EXHAUSTED,
                "%.1f MiB of host memory is needed, but %.1f MiB is free", bytes / 0x1p20,
                free / 0x1p20);
  }
  bytes = std::max<uint64_t>(bytes, 1);
  void* const data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    return Fail(error, EXPERTD_RESOURCE_EXHAUSTED, "cannot map %.1f MiB: %s", bytes / 0x1p20,
                std::generic_category().message(errno).c_str());
  }
  madvise(data, bytes, MADV_HUGEPAGE);  // Only advice: small pages work too.
  *pages = Pages(data, Unmap{bytes});
  return EXPERTD_OK;
}

void DropPages(std::span<char> unused) {
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  void* first = unused.data();
  size_t bytes = unused.size();
  if (std::align(page_bytes, page_bytes, first, bytes) == nullptr) return;
  madvise(first, bytes / page_bytes * page_bytes, MADV_DONTNEED);
}

}  // namespace expertd::cpu
