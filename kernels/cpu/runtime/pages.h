// Anonymous memory, on huge pages where the kernel offers them.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_PAGES_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_PAGES_H_

#include <cstdint>
#include <memory>
#include <span>

#include "kernels/abi/base/types.h"

namespace expertd::cpu {

struct Unmap {
  void operator()(void* data) const;
  uint64_t bytes;
};

using Pages = std::unique_ptr<void, Unmap>;

// At least `bytes` of zeros. Asking for more than is free fails here, and not by
// the kernel ending the process once the pages are touched.
ExpertdCode MapPages(uint64_t bytes, Pages* pages, ExpertdError* error);

// Gives the whole pages within `unused` back to the system.
void DropPages(std::span<char> unused);

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_PAGES_H_
