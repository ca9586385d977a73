// MoeAlignBlockSize: the outputs are filled with padding, and the sort then writes
// the slots over it.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_ALIGN_BLOCK_SIZE_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_ALIGN_BLOCK_SIZE_H_

#include <algorithm>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/sort.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/moe/slots.h"
#include "kernels/gpu/portable/moe/sort.h"

namespace expertd::portable {

struct AlignPaddingBody {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  int32_t* sorted;
  int64_t sorted_size;
  int32_t* owners;
  int64_t owners_size;
  int32_t slots;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int64_t i = int64_t{wave.block()} * kThreads + wave.thread();
    if (i < sorted_size) sorted[i] = slots;
    if (i < owners_size) owners[i] = -1;
  }
};

struct AlignJob {
  ExpertdMoeAlignBlockSizeArgs args;
  const SortSpace::Ranked* ranked;

  template <typename Wave>
  EXPERTD_DEVICE int32_t Bucket(const Wave& wave, int32_t slot) const {
    return ExpertOfSlot(wave, args, args.num_experts, slot).local;
  }

  EXPERTD_DEVICE void Place(int32_t slot, int32_t row) const {
    if (row < 0) return;
    static_cast<int32_t*>(args.sorted_token_ids.data)[row] = slot;
    // Padding only ever ends a block, so each has a first slot to label it.
    const int32_t block_size = args.block_size;
    if (row % block_size == 0) {
      static_cast<int32_t*>(args.expert_ids.data)[row / block_size] = ranked[slot].bucket;
    }
  }

  template <typename Wave>
  EXPERTD_DEVICE void Finish(const Wave& wave, const int32_t* offsets, ScanLocal& /*scan*/) const {
    if (wave.thread() != 0) return;
    *static_cast<int32_t*>(args.num_tokens_post_pad.data) = offsets[args.num_experts];
  }
};

struct MoeAlignBlockSizeKernel {
  using Args = ExpertdMoeAlignBlockSizeArgs;
  static constexpr char kName[] = "portable.moe_align_block_size";

  static SortShape Shape(const Args& args) {
    return {SlotCount(args.topk_ids), static_cast<int32_t>(args.num_experts),
            static_cast<int32_t>(args.block_size)};
  }

  static uint64_t ScratchBytes(const Args& args) {
    BumpAllocator allocator(nullptr);
    const SortSpace space(Shape(args), allocator);
    return allocator.bytes();
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    const SortShape shape = Shape(args);
    const AlignPaddingBody padding{
        static_cast<int32_t*>(args.sorted_token_ids.data), args.sorted_token_ids.shape[0],
        static_cast<int32_t*>(args.expert_ids.data), args.expert_ids.shape[0], shape.slots};
    launcher.Run(
        CeilDiv(std::max(padding.sorted_size, padding.owners_size), AlignPaddingBody::kThreads),
        padding);
    BumpAllocator allocator(scratch);
    const SortSpace space(shape, allocator);
    Sort(launcher, AlignJob{args, space.ranked}, shape, space);
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_ALIGN_BLOCK_SIZE_H_
