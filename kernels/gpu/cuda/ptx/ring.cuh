// A ring of shared-memory stages between loaders and warps that multiply. Needs sm_90a.

#ifndef EXPERTD_KERNELS_GPU_CUDA_PTX_RING_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_PTX_RING_CUH_

#include <cstdint>

#include "kernels/gpu/cuda/ptx/wgmma.cuh"
#include "kernels/gpu/cuda/wave.cuh"

namespace expertd::cuda {

// A thread's place in the ring. The stages are followed by two barriers for each.
template <int kStages, int kStageBytes>
class StageRing {
 public:
  static constexpr int kBytes = kStages * (kStageBytes + 2 * sizeof(uint64_t));

  EXPERTD_DEVICE explicit StageRing(uint32_t base) : base_(base) {}

  // One thread calls it, before a barrier of the block.
  EXPERTD_DEVICE void Init(int arrivals_to_fill, int arrivals_to_empty) const {
    for (StageRing each = *this; each.lap_ == 0; each.Advance()) {
      InitBarrier(each.full(), arrivals_to_fill);
      InitBarrier(each.empty(), arrivals_to_empty);
    }
    FenceAsyncProxy();
  }

  EXPERTD_DEVICE uint32_t index() const { return index_; }
  EXPERTD_DEVICE uint32_t stage() const { return base_ + index_ * kStageBytes; }
  EXPERTD_DEVICE uint32_t full() const { return base_ + kStages * kStageBytes + index_ * 8; }
  EXPERTD_DEVICE uint32_t empty() const { return full() + kStages * 8; }
  EXPERTD_DEVICE void AwaitFull() const { Await(full(), lap_); }
  // On the first lap this names the phase before the first, which counts as over.
  EXPERTD_DEVICE void AwaitEmpty() const { Await(empty(), lap_ ^ 1); }

  EXPERTD_DEVICE void Advance() {
    if (++index_ == kStages) index_ = 0, lap_ ^= 1;
  }
  EXPERTD_DEVICE void Advance(int stages) {
    index_ += stages;
    lap_ ^= index_ / kStages % 2;
    index_ %= kStages;
  }

  // Calls function(ring, i) at every step-th stage i of the next `count`, from `first` on. A
  // lap is a loop of its own, in which addresses only need incrementing.
  template <typename Function>
  EXPERTD_DEVICE void ForEach(int first, int count, int step, Function function) const {
    StageRing at = *this;
    at.index_ = Uniform(index_);
    at.lap_ = Uniform(lap_);
    at.Advance(first);
#pragma unroll 1
    for (int i = first; i < count; at.Advance(0)) {
      const int stop = min(count, i + kStages - static_cast<int>(at.index_));
#pragma unroll 1
      do {
        function(at, i);
        at.index_ += step;
      } while ((i += step) < stop);
    }
  }

 private:
  uint32_t base_;
  uint32_t index_ = 0;
  uint32_t lap_ = 0;  // Modulo 2.
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_PTX_RING_CUH_
