// Experts that stay in host memory and run on a GPU.
//
// They are cut into chunks, each kept as a pinned image of the GPU's own layout. A call fetches the
// chunks into two slots in turn, and runs one while the next arrives, adding up in f32.

#ifndef EXPERTD_SERVICE_PLACEMENT_STREAMING_H_
#define EXPERTD_SERVICE_PLACEMENT_STREAMING_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "service/base/host_memory.h"
#include "service/device/device.h"
#include "service/engine/stage.h"

namespace expertd::service {

// The slots on one GPU, which chunks of one spec share. One call or load uses them at a time.
class StreamingSlots {
 public:
  static bool Suits(const Device& device) {
    return !device.is_host() && device.module().experts_memory != nullptr;
  }
  static absl::StatusOr<std::unique_ptr<StreamingSlots>> Create(Device& device);

  Device& device() const { return device_; }
  uint64_t device_bytes() const;

  // `turn` is 0 or 1.
  absl::StatusOr<Experts*> SlotFor(const ExpertdExpertsSpec& spec, int turn);
  // Returns when the slot's contents are in `image`, which is pinned.
  absl::Status Save(const Experts& slot, char* image);

 private:
  struct Slot {
    Experts weights;
    int turn;
  };

  StreamingSlots(Device& device, Stream stream) : device_(device), stream_(std::move(stream)) {}

  Device& device_;
  std::deque<Slot> slots_;
  Stream stream_;
};

// The streamed copies of some experts that are resident on the host. As a policy, it turns a
// FusedMoe on those, which must have no expert_map, into fetches and launches on the GPU. The slots
// outlive it.
class StreamingPolicy final : public StagePolicy {
 public:
  explicit StreamingPolicy(StreamingSlots& slots) : slots_(slots) {}

  Device& device() const { return slots_.device(); }
  // Of the images. They are taken as the experts are stored.
  uint64_t host_bytes() const;

  absl::Status Add(const Experts& resident);
  // In order of `index`.
  absl::Status Store(const Experts& resident, int64_t index, const ExpertdExpertSource& source);

  void Append(const ops::Step& step, BumpAllocator& temporaries, Stages& stages) const override;

 private:
  struct Chunk {
    Experts* slot;
    int64_t first;  // Of its experts.
    HostPages image;
    Pinning pinning;
  };

  // Returns the stage's index.
  static size_t AppendFetch(const Chunk& chunk, Stages& stages);

  StreamingSlots& slots_;
  std::map<const ExpertdExperts*, std::vector<Chunk>> chunks_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_PLACEMENT_STREAMING_H_
