// Large host buffers that are kept between calls: faulting pages in takes longer than filling them.
// They are the process's, and these functions are safe to call from several threads.

#ifndef EXPERTD_SERVICE_BASE_SPARE_BUFFERS_H_
#define EXPERTD_SERVICE_BASE_SPARE_BUFFERS_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

namespace expertd::service {

struct SpareBuffer {
  std::unique_ptr<std::string> bytes;
  uint64_t owner = 0;  // The number of the lease whose data it holds, or 0.
};

// One whose capacity is from `bytes` to twice that, `owner`'s if possible. Else an empty one.
SpareBuffer TakeSpareBuffer(uint64_t bytes, uint64_t owner);

// The oldest go once there are too many.
void KeepSpareBuffer(SpareBuffer buffer);

// Frees those that have been unused for `idle`, and returns whether there were any.
bool FreeSpareBuffers(std::chrono::seconds idle = {});

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_SPARE_BUFFERS_H_
