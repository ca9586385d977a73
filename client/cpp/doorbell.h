// What a GPU does for a stream-ordered call: copy, ring, wait, and copy back.

#ifndef EXPERTD_CLIENT_CPP_DOORBELL_H_
#define EXPERTD_CLIENT_CPP_DOORBELL_H_

#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/cuda_context.h"
#include "client/cpp/doorbell_kernel.h"
#include "proto/expertd/v1/ring.h"

namespace expertd {
inline namespace api {

// Its methods only enqueue, and are called in the context. Thread-safe.
class Doorbell {
 public:
  struct Options {
    // From the daemon's notice on. Without MPS that could use up a whole time slice.
    bool spins = false;
    // Clusters, and launches that overlap the last. To capture those takes CUDA 12.3.
    bool sm_90 = false;
    // For the one kernel that is then left. After it the GPU sets `client_gave_up`.
    absl::Duration patience = absl::Seconds(10);
  };

  Doorbell(std::shared_ptr<const CudaContext> context, Options options);
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  ~Doorbell();

  const CudaContext& context() const { return *context_; }
  bool has_kernel() const { return kernel_ != nullptr; }

  // Each call sets this word too, which the daemon never writes. No GPU sleeps, so the flag is
  // free.
  static v1::RingWord& Trace(v1::RingHeader& header) { return header.client_asleep; }

  // After the copies, writes `number` to the state of the cell of the ring at `ring`, and then to
  // its Trace. `on_device` says that the copies stay within this GPU's own memory.
  absl::Status Ring(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                    uint64_t ring, uint32_t number) const;
  // Holds the stream until the cell is released, and then copies.
  absl::Status Wait(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                    uint64_t ring) const;

 private:
  using Copies = absl::InlinedVector<DeviceCopy, 8>;

  // Gives the kernel what copies it can take, and returns the others.
  Copies Share(absl::Span<const DeviceCopy> copies, bool on_device, DoorbellArgs& args) const;
  absl::Status Copy(void* stream, absl::Span<const DeviceCopy> copies) const;
  absl::Status Launch(void* stream, DoorbellArgs args) const;

  const std::shared_ptr<const CudaContext> context_;
  const CudaDriver& cuda_;
  const Options options_;
  void* module_ = nullptr;
  void* kernel_ = nullptr;  // Null if the driver cannot compile PTX.
  unsigned cluster_blocks_ = 1;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_DOORBELL_H_
