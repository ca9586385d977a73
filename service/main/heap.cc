#include "service/main/heap.h"

#include <malloc.h>

#include <utility>

#include "service/handlers/inline_memory.h"

namespace expertd::service {
namespace {

constexpr std::chrono::seconds kTrimEvery{2};
// Faulting in the pages for so few bytes, once in that time, costs little.
constexpr uint64_t kQuietBytes = 32 << 20;

}  // namespace

void UseOneHeap() { mallopt(M_ARENA_MAX, 1); }

void KeepFreedPages() {
  // The values that glibc moves to by itself, but only once it has freed a large block.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
}

void HeapTrimmer::Tick() {
  const auto now = std::chrono::steady_clock::now();
  if (now - looked_ < kTrimEvery) return;
  looked_ = now;
  const uint64_t before = std::exchange(inline_bytes_, InlineBytesAdmitted());
  if (inline_bytes_ - before < kQuietBytes) malloc_trim(0);
}

}  // namespace expertd::service
