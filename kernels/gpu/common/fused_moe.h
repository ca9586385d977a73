// FusedMoe on the weights of experts.h: plan, two grouped GEMMs, weighted sum.

#ifndef EXPERTD_KERNELS_GPU_COMMON_FUSED_MOE_H_
#define EXPERTD_KERNELS_GPU_COMMON_FUSED_MOE_H_

#include <algorithm>
#include <cstdint>

#include "kernels/gpu/common/experts.h"
#include "kernels/gpu/portable/moe/fused_moe_batch.h"
#include "kernels/gpu/portable/moe/grouped_gemm.h"

namespace expertd::gpu {

// `Product` is one of kernels/gpu/portable/base/tile.h.
template <typename Product>
struct FusedMoeWith {
  using Args = ExpertdFusedMoeArgs;
  using Batch = portable::moe::Batch;
  using Scratch = portable::moe::Scratch<portable::moe::NoQuantiser>;

  static int64_t BatchTokens(const Args& args) {
    const int64_t token_bytes = 2 * portable::moe::TopK(args) *
                                (args.experts->gate_up.outputs() + args.experts->down.outputs());
    return std::clamp<int64_t>(portable::moe::kBatchBytes / token_bytes, 1,
                               portable::moe::Tokens(args));
  }

  static uint64_t ScratchBytes(const Args& args) {
    BumpAllocator counter(nullptr);
    const Scratch scratch(args, BatchTokens(args), counter);
    return counter.bytes();
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* memory) {
    const int64_t tokens = portable::moe::Tokens(args), size = BatchTokens(args);
    for (int64_t begin = 0; begin < tokens; begin += size) {
      const Batch batch{args, begin, std::min(begin + size, tokens)};
      BumpAllocator allocator(memory);
      const Scratch scratch(args, batch.end - begin, allocator);
      Plan(launcher, batch, portable::kTileSide, scratch);
      Multiply(launcher, *args.experts, scratch);
      Sum(launcher, batch, scratch);
    }
  }

 private:
  template <typename Launcher>
  static void Multiply(Launcher& launcher, const ExpertdExperts& experts, const Scratch& scratch) {
    const int64_t tiles =
        portable::MaxTiles(scratch.shape.slots, scratch.shape.buckets, portable::kTileSide);
    portable::GroupedGemmBody<Product> gemm{
        .weights = portable::ImageWeights::Of(experts.gate_up, experts.spec),
        .tiles = scratch.tiles,
        .tile_count = &scratch.counts->tiles,
        .row_sources = scratch.row_sources,
        .in = scratch.h,
        .in_stride = experts.gate_up.outputs(),
        .out = scratch.h,
        .activation = portable::Activation(experts.spec.activation, experts.spec.gated),
    };
    launcher.Run(tiles * gemm.parts(), gemm);
    gemm.weights = portable::ImageWeights::Of(experts.down, experts.spec);
    gemm.row_sources = nullptr;
    gemm.out = scratch.y;
    launcher.Run(tiles * gemm.parts(), gemm);
  }

  template <typename Launcher>
  static void Sum(Launcher& launcher, const Batch& batch, const Scratch& scratch) {
    portable::WeightedSumArgs sum{.rows = scratch.y,
                                  .dtype = batch.args.experts->spec.dtype,
                                  .rows_aligned = true,
                                  .k = static_cast<int32_t>(portable::moe::TopK(batch.args)),
                                  .scale = 1};
    batch.ForEachPiece([&](const portable::moe::Piece& piece) {
      sum.terms = scratch.terms + piece.in_batch * sum.k;
      sum.addend = piece.RowsOf(piece.segment.addend);
      sum.out = piece.RowsOf(piece.segment.out);
      portable::WeightedSumOf<uint16_t>(launcher, sum);
    });
  }
};

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_FUSED_MOE_H_
