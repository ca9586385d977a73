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

// A kept buffer with a capacity from `bytes` to twice that, preferably `owner`'s. An empty buffer
// if there is none.
SpareBuffer TakeSpareBuffer(uint64_t bytes, uint64_t owner);

// Keeps the buffer for reuse, and frees the oldest ones if too many bytes are kept.
void KeepSpareBuffer(SpareBuffer buffer);

// Frees the buffers that have been unused for `idle`, and returns whether there were any.
bool FreeSpareBuffers(std::chrono::seconds idle = {});

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_SPARE_BUFFERS_H_
