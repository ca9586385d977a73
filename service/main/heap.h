// Keeping freed heap pages while large messages keep coming, and returning them once they stop.

#ifndef EXPERTD_SERVICE_MAIN_HEAP_H_
#define EXPERTD_SERVICE_MAIN_HEAP_H_

#include <chrono>
#include <cstdint>

namespace expertd::service {

// Before any thread starts. glibc would give threads heaps of their own, and has no call that
// returns the free end of those to the kernel.
void UseOneHeap();

// gRPC reads a large request into many small buffers, whose pages would be faulted in anew for
// every call.
void KeepFreedPages();

class HeapTrimmer {
 public:
  // Every two seconds it returns the heap's free pages, unless inline tensors have been using them.
  void Tick();

 private:
  std::chrono::steady_clock::time_point looked_;
  uint64_t inline_bytes_ = 0;  // Admitted until then.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_HEAP_H_
