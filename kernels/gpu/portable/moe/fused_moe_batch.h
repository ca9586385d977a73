// The host's side of FusedMoe up to the GEMMs, on any GPU. A long call runs as several
// batches, so that its scratch stays bounded.
//
// The module's ExpertdExperts gives the strides of the intermediates, as gate_up.outputs()
// and down.outputs(). A *quantiser* serves GEMMs that take FP8 activations:
//
//   static int64_t SlotBytes(const Args& args);   // Of scratch, for a slot's quantised inputs.
//   // Optional: quantises x into that scratch, and points it there.
//   static void Run(Launcher&, const ExpertdExpertsSpec&, const Piece&, char* quantised,
//                   ExpertdTensor& x);

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_FUSED_MOE_BATCH_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_FUSED_MOE_BATCH_H_

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/abi/ops/fused_moe.h"
#include "kernels/gpu/portable/moe/fused_moe_plan.h"
#include "kernels/gpu/portable/moe/stage_inputs.h"

namespace expertd::portable::moe {

using Args = ExpertdFusedMoeArgs;

inline constexpr int64_t kBatchBytes = int64_t{3} << 29;  // Of the intermediates.

inline std::span<const ExpertdMoeSegment* const> Segments(const Args& args) {
  return {args.segments, static_cast<size_t>(args.segment_count)};
}

inline int64_t TopK(const Args& args) { return args.segments[0]->topk_ids.shape[1]; }

inline int64_t Tokens(const Args& args) {
  int64_t tokens = 0;
  for (const ExpertdMoeSegment* segment : Segments(args)) tokens += segment->x.shape[0];
  return tokens;
}

// The tokens that a segment has in a batch.
struct Piece {
  const ExpertdMoeSegment& segment;
  int64_t in_segment, in_batch, tokens;

  ExpertdTensor RowsOf(const ExpertdTensor& tensor) const {
    return portable::RowsOf(tensor, in_segment, tokens);
  }
};

// Tokens [begin, end) of the segments laid end to end.
struct Batch {
  const Args& args;
  int64_t begin, end;

  template <typename Function>
  void ForEachPiece(Function function) const {
    int64_t start = 0;
    for (const ExpertdMoeSegment* segment : Segments(args)) {
      const int64_t from = std::max(begin, start), to = std::min(end, start + segment->x.shape[0]);
      if (from < to) function(Piece{*segment, from - start, from - begin, to - from});
      start += segment->x.shape[0];
    }
  }
};

struct NoQuantiser {
  static int64_t SlotBytes(const Args& /*args*/) { return 0; }
};

// What a batch keeps in scratch.
template <typename Quantiser, typename Experts = ExpertdExperts>
struct Scratch {
  static const Experts& ExpertsOf(const Args& args) { return *args.experts; }

  Scratch(const Args& args, int64_t tokens, BumpAllocator& memory)
      : shape{static_cast<int32_t>(tokens * TopK(args)),
              static_cast<int32_t>(ExpertsOf(args).spec.experts)},
        sort(shape, memory),
        row_sources(memory.Take<const uint16_t*>(shape.slots)),
        terms(memory.Take<SumTerm>(shape.slots)),
        tiles(memory.Take<TileRun>(MaxTiles(shape.slots, shape.buckets, kLeastTileRows))),
        counts(memory.Take<TileCounts>(1)),
        finished(memory.Take<int32_t>(MaxTiles(shape.slots, shape.buckets, kLeastTileRows))),
        h(memory.Take<uint16_t>(int64_t{shape.slots} * ExpertsOf(args).gate_up.outputs())),
        y(memory.Take<uint16_t>(int64_t{shape.slots} * ExpertsOf(args).down.outputs())),
        quantised(memory.Take<char>(shape.slots * Quantiser::SlotBytes(args))) {}

  SortShape shape;
  SortSpace sort;
  const uint16_t** row_sources;
  SumTerm* terms;
  TileRun* tiles;
  TileCounts* counts;
  int32_t* finished;
  uint16_t* h;
  uint16_t* y;  // Until the second GEMM, it holds any staged tokens.
  char* quantised;
};

// `x` has the piece's tokens.
inline PlanSegment Describe(const Piece& piece, const ExpertdTensor& x, int64_t global_experts) {
  const ExpertdMoeSegment& segment = piece.segment;
  const bool mapped = Present(segment.expert_map);
  return {
      .ids = piece.RowsOf(segment.topk_ids).data,
      .weights = static_cast<const float*>(piece.RowsOf(segment.topk_weights).data),
      .x = static_cast<const uint16_t*>(x.data),
      .expert_map = mapped ? static_cast<const int32_t*>(segment.expert_map.data) : nullptr,
      .status = segment.status,
      .ids_stride = segment.topk_ids.strides[0],
      .weights_stride = segment.topk_weights.strides[0],
      .x_stride = x.strides[0],
      .in_segment = static_cast<int32_t>(piece.in_segment),
      .begin = static_cast<int32_t>(piece.in_batch),
      .end = static_cast<int32_t>(piece.in_batch + piece.tokens),
      .global_experts = static_cast<int32_t>(mapped ? segment.expert_map.shape[0] : global_experts),
      .ids_dtype = segment.topk_ids.dtype,
  };
}

// Whether the GEMM cannot read a segment's tokens as they are, so that they are copied to `y`.
inline bool IsStaged(const ExpertdExpertsSpec& spec, const Args& args,
                     const ExpertdMoeSegment& segment) {
  return spec.act_order || args.weight_on_input || !RowsAligned(segment.x, 16);
}

// Stages or quantises the piece's tokens, if the GEMM cannot read them as they are.
template <typename Launcher, typename Quantiser>
PlanSegment Prepare(Launcher& launcher, const Args& args, const Piece& piece,
                    const Scratch<Quantiser>& scratch) {
  const auto& experts = scratch.ExpertsOf(args);
  const int64_t stride = experts.down.outputs();
  ExpertdTensor x = piece.RowsOf(piece.segment.x);
  if (IsStaged(experts.spec, args, piece.segment)) {
    const int64_t copies = experts.spec.act_order ? TopK(args) : 1;
    const StageInputsBody stage{
        .segment = Describe(piece, x, args.global_experts),
        .gate_up = experts.gate_up,
        .images = static_cast<const int32_t*>(args.images.data),
        .first_expert = static_cast<int32_t>(args.first_expert),
        .experts = static_cast<int32_t>(experts.spec.experts),
        .copies = static_cast<int32_t>(copies),
        .dtype = x.dtype,
        .weight_on_input = args.weight_on_input != 0,
        .staged = scratch.y + piece.in_batch * copies * stride,
        .stride = stride,
    };
    launcher.Run(piece.tokens * copies, stage);
    x.data = stage.staged;
    x.strides[0] = copies * stride;
  }
  if constexpr (requires { &Quantiser::Run; })
    Quantiser::Run(launcher, experts.spec, piece, scratch.quantised, x);
  PlanSegment prepared = Describe(piece, x, args.global_experts);
  if (experts.spec.act_order) prepared.pick_stride = static_cast<int32_t>(stride);
  return prepared;
}

template <typename Launcher, typename Quantiser>
void Plan(Launcher& launcher, const Batch& batch, int tile_rows,
          const Scratch<Quantiser>& scratch) {
  const Args& args = batch.args;
  FusedMoePlan plan{
      .k = static_cast<int32_t>(TopK(args)),
      .experts = scratch.shape.buckets,
      .first_expert = static_cast<int32_t>(args.first_expert),
      .tile_rows = tile_rows,
      .images = static_cast<const int32_t*>(args.images.data),
      .weighted = !args.weight_on_input,
      .y_stride = scratch.ExpertsOf(args).down.outputs(),
      .row_sources = scratch.row_sources,
      .terms = scratch.terms,
      .tiles = scratch.tiles,
      .counts = scratch.counts,
      .finished = scratch.finished,
  };
  PlanSegment* next = plan.segments;
  batch.ForEachPiece(
      [&](const Piece& piece) { *next++ = Prepare(launcher, args, piece, scratch); });
  Sort(launcher, plan, scratch.shape, scratch.sort);
}

}  // namespace expertd::portable::moe

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_FUSED_MOE_BATCH_H_
