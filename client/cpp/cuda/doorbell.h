// What a GPU does for a stream-ordered call: copy, ring, wait, and copy back. If the call has
// failed, it then poisons the outputs.

#ifndef EXPERTD_CLIENT_CPP_CUDA_DOORBELL_H_
#define EXPERTD_CLIENT_CPP_CUDA_DOORBELL_H_

#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/cpp/cuda/cuda_context.h"
#include "client/cpp/cuda/doorbell_kernel.h"
#include "client/cpp/cuda/pinned_words.h"
#include "proto/expertd/v1/ring.h"

namespace expertd {
inline namespace api {

// Its methods only enqueue, and are called in the context. Thread-safe.
class Doorbell {
 public:
  struct Options {
    // Whether a kernel spins from the daemon's early signal on. Without MPS that could use up a
    // whole time slice.
    bool spins = false;
    // Whether to use clusters, and launches that overlap the one before. Capturing those takes
    // CUDA 12.3.
    bool sm_90 = false;
    // How long the kernel spins for the daemon's last kernel. After that the GPU sets
    // `client_gave_up`.
    absl::Duration patience = absl::Seconds(10);
  };

  using Fills = absl::InlinedVector<DeviceFill, DoorbellArgs::kMaxFills>;

  // Fails if the driver cannot compile the kernel.
  static absl::StatusOr<std::shared_ptr<const Doorbell>> Create(
      std::shared_ptr<const CudaContext> context, Options options);
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  ~Doorbell();

  const CudaContext& context() const { return *context_; }
  const std::shared_ptr<PinnedWords>& words() const { return words_; }

  // The GPU sets both when it poisons a call's outputs, and the host clears them. The first is the
  // ring's own: the daemon never writes that word, and no GPU sleeps, so it is free.
  static v1::RingWord& Poisoned(v1::RingHeader& header) { return header.client_asleep; }
  v1::RingWord& any_poisoned() const { return *any_poisoned_.host; }

  // After the copies, writes `number` to the state of the cell of the ring at `ring`.
  // `on_device` says that the copies stay within this GPU's own memory.
  absl::Status Ring(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                    uint64_t ring, uint32_t number) const;
  // Holds the stream until the cell is released, and then copies. After a failure it fills.
  absl::Status Wait(void* stream, absl::Span<const DeviceCopy> copies, bool on_device,
                    uint64_t ring, absl::Span<const DeviceFill> fills) const;

 private:
  using Copies = absl::InlinedVector<DeviceCopy, 8>;

  Doorbell(std::shared_ptr<const CudaContext> context, Options options);
  absl::Status Load();
  // Gives the kernel what copies it can take, and returns the others.
  Copies Share(absl::Span<const DeviceCopy> copies, bool on_device, DoorbellArgs& args) const;
  absl::Status Copy(void* stream, absl::Span<const DeviceCopy> copies) const;
  absl::Status Launch(void* stream, DoorbellArgs args) const;

  const std::shared_ptr<const CudaContext> context_;
  const CudaDriver& cuda_;
  const Options options_;
  const std::shared_ptr<PinnedWords> words_;
  PinnedWords::Word any_poisoned_;
  void* module_ = nullptr;
  void* kernel_ = nullptr;
  unsigned cluster_blocks_ = 1;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_DOORBELL_H_
