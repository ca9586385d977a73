// What a GPU does for a stream-ordered call: copy, ring, wait, and copy back.

#ifndef EXPERTD_CLIENT_CPP_DOORBELL_H_
#define EXPERTD_CLIENT_CPP_DOORBELL_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "client/cpp/cuda_context.h"
#include "proto/expertd/v1/ring.h"

namespace expertd {
inline namespace api {

// Between device addresses.
struct DeviceCopy {
  uint64_t to;
  uint64_t from;
  uint64_t bytes;
};

// Its methods only enqueue, and are called in the context. Thread-safe.
class Doorbell {
 public:
  explicit Doorbell(std::shared_ptr<const CudaContext> context);
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  ~Doorbell();

  const CudaContext& context() const { return *context_; }

  // Each call sets this word too, which the daemon never writes. No GPU sleeps, so the flag is
  // free.
  static v1::RingWord& Trace(v1::RingHeader& header) { return header.client_asleep; }

  // After the copies, writes `number` to the state of the cell of the ring at `ring`, and then to
  // its Trace. `on_device` says that the copies all go to this GPU's own memory.
  absl::Status Ring(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                    uint64_t ring, uint32_t number) const;
  // Holds the stream until the cell is released, and then copies.
  absl::Status Wait(void* stream, uint64_t ring, absl::Span<const DeviceCopy> copies) const;

 private:
  absl::Status Copy(void* stream, const DeviceCopy& copy) const;

  const std::shared_ptr<const CudaContext> context_;
  const CudaDriver& cuda_;
  void* module_ = nullptr;
  void* kernel_ = nullptr;  // Null if the driver cannot compile PTX.
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_DOORBELL_H_
