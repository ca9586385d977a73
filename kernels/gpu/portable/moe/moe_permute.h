// MoePermute: the sort gives each slot a row, and then each piece of x is read once and
// written to its token's K rows.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_PERMUTE_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_PERMUTE_H_

#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/sort.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/pack.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/moe/slots.h"
#include "kernels/gpu/portable/moe/sort.h"

namespace expertd::portable {

// The buckets are the local experts, then every global one, then one for invalid ids.
struct PermuteJob {
  ExpertdMoePermuteArgs args;
  int32_t local_experts;
  const SortSpace::Ranked* ranked;
  int32_t* rows;  // [N] each slot's row, complemented unless its expert is local.

  template <typename Wave>
  EXPERTD_DEVICE int32_t Bucket(const Wave& wave, int32_t slot) const {
    const SlotExpert expert = ExpertOfSlot(wave, args, local_experts, slot);
    if (expert.local >= 0) return expert.local;
    return local_experts + (expert.global >= 0 ? expert.global : args.num_experts);
  }

  EXPERTD_DEVICE void Place(int32_t slot, int32_t row) const {
    const bool local = ranked[slot].bucket < local_experts;
    rows[slot] = local ? row : ~row;
    static_cast<int32_t*>(args.inv_permuted_idx.data)[SlotOffset(args.inv_permuted_idx, slot)] =
        row;
    static_cast<int32_t*>(args.permuted_idx.data)[row] = local ? slot : SlotCount(args.topk_ids);
  }

  template <typename Wave>
  EXPERTD_DEVICE void Finish(const Wave& wave, const int32_t* offsets, ScanLocal& /*scan*/) const {
    for (int e = wave.thread(); e <= local_experts; e += kSortThreads) {
      static_cast<int64_t*>(args.expert_first_token_offset.data)[e] = offsets[e];
    }
  }
};

// Rows are moved in `Piece`s, which is also the unit of `width` and the strides.
template <typename Piece>
struct PermuteRowsBody {
  static constexpr int kThreads = 128;
  using Local = NoLocal;

  const Piece* x;
  int64_t x_stride;
  Piece* permuted;
  int64_t permuted_stride;
  const int32_t* rows;
  int32_t k;
  int32_t width;
  int32_t blocks_per_token;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int32_t token = wave.block() / blocks_per_token;
    const int32_t column = wave.block() % blocks_per_token * kThreads + wave.thread();
    if (column >= width) return;
    const Piece piece = x[token * x_stride + column];
    for (int i = 0; i < k; ++i) {
      const int32_t row = rows[token * k + i];
      permuted[(row >= 0 ? row : ~row) * permuted_stride + column] = row >= 0 ? piece : Piece{};
    }
  }
};

struct MoePermuteKernel {
  using Args = ExpertdMoePermuteArgs;
  static constexpr char kName[] = "portable.moe_permute";

  struct Plan {
    Plan(const Args& args, void* scratch)
        : allocator(scratch),
          local_experts(args.expert_first_token_offset.shape[0] - 1),
          shape{SlotCount(args.topk_ids),
                static_cast<int32_t>(local_experts + args.num_experts + 1)},
          space(shape, allocator),
          rows(allocator.Take<int32_t>(shape.slots)) {}

    BumpAllocator allocator;
    int32_t local_experts;
    SortShape shape;
    SortSpace space;
    int32_t* rows;
  };

  static uint64_t ScratchBytes(const Args& args) { return Plan(args, nullptr).allocator.bytes(); }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    const Plan plan(args, scratch);
    Sort(launcher, PermuteJob{args, plan.local_experts, plan.space.ranked, plan.rows}, plan.shape,
         plan.space);
    if (MovesIn(args, 16)) {
      MoveRows<Pack<uint32_t, 4>>(launcher, args, plan.rows);
    } else if (MovesIn(args, 2)) {
      MoveRows<uint16_t>(launcher, args, plan.rows);
    } else {
      MoveRows<uint8_t>(launcher, args, plan.rows);
    }
  }

  static bool MovesIn(const Args& args, int bytes) {
    return args.x.shape[1] * ElementBytes(args.x.dtype) % bytes == 0 &&
           RowsAligned(args.x, bytes) && RowsAligned(args.permuted, bytes);
  }

  template <typename Piece, typename Launcher>
  static void MoveRows(Launcher& launcher, const Args& args, const int32_t* rows) {
    using Body = PermuteRowsBody<Piece>;
    const auto pieces = [&](int64_t elements) -> int64_t {
      return elements * ElementBytes(args.x.dtype) / sizeof(Piece);
    };
    const int32_t width = pieces(args.x.shape[1]);
    const int32_t blocks_per_token = CeilDiv(width, Body::kThreads);
    launcher.Run(args.x.shape[0] * blocks_per_token,
                 Body{static_cast<const Piece*>(args.x.data), pieces(args.x.strides[0]),
                      static_cast<Piece*>(args.permuted.data), pieces(args.permuted.strides[0]),
                      rows, static_cast<int32_t>(args.topk_ids.shape[1]), width, blocks_per_token});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_MOE_PERMUTE_H_
