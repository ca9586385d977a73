// FusedMoe: plan, gate and up GEMM with the activation, down GEMM, weighted sum.
//
// Nothing comes back to the host in between; the GEMMs read their tiles from the
// plan. A few tokens skip the plan (gemv_moe.cu). A long call runs as several batches, so that
// its scratch stays bounded.

#include "kernels/abi/ops/fused_moe.h"

#include <algorithm>

#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/moe/gemm/grouped_gemm.cuh"
#include "kernels/gpu/cuda/moe/gemv_moe.cuh"
#include "kernels/gpu/cuda/moe/quantise_rows.cuh"
#include "kernels/gpu/portable/moe/fused_moe_batch.h"

namespace expertd::cuda {
namespace {

using portable::moe::Args;
using portable::moe::Batch;
using portable::moe::kBatchBytes;
using portable::moe::Piece;
using portable::moe::Tokens;
using portable::moe::TopK;

// A slot's share of a quantised x.
int64_t QuantisedBytes(const Args& args) {
  const ExpertdExpertsSpec& spec = args.experts->spec;
  if (spec.format != EXPERTD_WEIGHTS_FP8) return 0;
  return CeilDiv(QuantisedPitch(spec.hidden), TopK(args));
}

int64_t MaxBatchTokens(const Args& args) {
  const int64_t slot_bytes =
      2 * (args.experts->gate_up.outputs() + args.experts->down.outputs()) + QuantisedBytes(args);
  return std::clamp<int64_t>(kBatchBytes / (slot_bytes * TopK(args)), 1, Tokens(args));
}

struct Quantiser {
  static constexpr auto kSlotBytes = QuantisedBytes;

  [[gnu::always_inline]] static void Run(Launcher& launcher, const Piece& piece, char* quantised,
                                         ExpertdTensor& x) {
    const int64_t pitch = QuantisedPitch(x.shape[1]);
    char* const rows = quantised + piece.in_batch * pitch;
    QuantiseRows(launcher, x, rows);
    x.data = rows;
    x.strides[0] = pitch / 2;
  }
};

using Scratch = portable::moe::Scratch<Quantiser>;

using LaunchGemm = void(Launcher&, const GroupedGemm&);

void RunBatch(Launcher& launcher, const Batch& batch, int tile_rows, LaunchGemm launch_gemm,
              bool quantise, void* memory) {
  const ExpertdExperts& experts = *batch.args.experts;
  const int32_t k = TopK(batch.args);
  BumpAllocator allocator(memory);
  const Scratch scratch(batch.args, batch.end - batch.begin, allocator);
  Plan(launcher, batch, tile_rows, quantise, scratch);

  // Quantised rows are no longer than plain ones.
  const int32_t h_stride =
      quantise ? QuantisedPitch(experts.spec.intermediate) / 2 : experts.gate_up.outputs();
  GroupedGemm gemm{
      .matrix = experts.gate_up,
      .tiles = scratch.tiles,
      .counts = scratch.counts,
      .first = true,
      .row_sources = scratch.row_sources,
      .in = scratch.h,
      .in_stride = h_stride,
      .out = scratch.h,
      .out_stride = h_stride,
      .activation = portable::Activation(experts.spec.activation, experts.spec.gated),
      .dtype = experts.spec.dtype,
      .max_tiles = portable::MaxTiles(scratch.shape.slots, scratch.shape.buckets, tile_rows),
  };
  launch_gemm(launcher, gemm);
  gemm.matrix = experts.down;
  gemm.first = false;
  gemm.out = scratch.y;
  gemm.out_stride = experts.down.outputs();
  launch_gemm(launcher, gemm);

  // Most of a larger y has been written back already.
  const bool cached = int64_t{scratch.shape.slots} * gemm.out_stride * 2 <= launcher.l2_bytes();
  batch.ForEachPiece([&](const Piece& piece) {
    portable::WeightedSumOf<uint16_t>(launcher, {
                                                    .rows = scratch.y,
                                                    .dtype = experts.spec.dtype,
                                                    .rows_aligned = true,
                                                    .terms = scratch.terms + piece.in_batch * k,
                                                    .k = k,
                                                    .scale = 1,
                                                    .addend = piece.RowsOf(piece.segment.addend),
                                                    .out = piece.RowsOf(piece.segment.out),
                                                    .spent = cached,
                                                });
  });
}

template <int kTileRows, LaunchGemm kLaunchGemm, bool kQuantises = false>
struct FusedMoeKernel {
  using Args = ExpertdFusedMoeArgs;
  static constexpr bool kQuantisesActivations = kQuantises;
  // The GEMMs with 16-bit operands all add 16 columns at a time, in order, to one f32 sum, and
  // mma.sync and wgmma round that sum alike.
  static constexpr uint8_t kMergeClass = kQuantises ? 2 : 1;

  static uint64_t ScratchBytes(const Args& args) {
    BumpAllocator counter(nullptr);
    const Scratch scratch(args, MaxBatchTokens(args), counter);
    return counter.bytes();
  }

  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    // Equal batches: a short last one would read all the weights for few tokens.
    const int64_t tokens = Tokens(args),
                  size = CeilDiv(tokens, CeilDiv(tokens, MaxBatchTokens(args)));
    for (int64_t begin = 0; begin < tokens; begin += size) {
      RunBatch(launcher, {args, begin, std::min(begin + size, tokens)}, kTileRows, kLaunchGemm,
               kQuantises, scratch);
    }
  }
};

// What the kernels without a plan share. They split a sum among warps, so their bits differ from
// the GEMMs', and their calls are never merged.
struct FewTokens {
  using Args = ExpertdFusedMoeArgs;

  // Slots that pick the same expert each read it, so that must be rare, and the more so
  // the larger the weights.
  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    const int64_t slots = Tokens(args) * TopK(args);
    const int sparsity = UnitsOf(args.experts->spec.format) == 1 ? 4 : 8;
    if (args.segment_count > 1 || slots > GemvMoe::kMaxSlots ||
        (Tokens(args) > 1 && sparsity * slots > args.global_experts)) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED,
                  "it is for a few tokens that seldom share an expert");
    }
    if (args.experts->spec.hidden % 32 != 0 || args.experts->spec.intermediate % 32 != 0) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "a width is not a multiple of 32");
    }
    return EXPERTD_OK;
  }

  static uint64_t ScratchBytes(const Args& args) {
    BumpAllocator counter(nullptr);
    const Scratch scratch(args, Tokens(args), counter);
    return counter.bytes();
  }

  static GemvMoe Describe(Launcher& launcher, const Args& args, BumpAllocator& memory) {
    const Scratch scratch(args, Tokens(args), memory);
    return {
        .segment = Prepare(launcher, args, {*args.segments[0], 0, 0, Tokens(args)}, scratch),
        .k = static_cast<int32_t>(TopK(args)),
        .first_expert = static_cast<int32_t>(args.first_expert),
        .experts = static_cast<int32_t>(args.experts->spec.experts),
        .weighted = !args.weight_on_input,
        .h = scratch.h,
        .h_stride = args.experts->gate_up.outputs(),
    };
  }
};

struct SlicedKernel : FewTokens, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.sliced";

  static int64_t Slices(const Args& args) {
    return Tokens(args) * TopK(args) * args.experts->gate_up.panels;
  }

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    const ExpertdExpertsSpec& spec = args.experts->spec;
    if (!spec.gated || spec.hidden > kMaxSlicedHidden) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes gated experts up to %d wide",
                  kMaxSlicedHidden);
    }
    return FewTokens::Supports(args, reason);
  }

  static uint64_t ScratchBytes(const Args& args) {
    return RoundUp(FewTokens::ScratchBytes(args), 256) +
           RoundUp(Slices(args) * args.experts->down.outputs() * sizeof(float), 256);
  }

  static void Launch(Launcher& launcher, const Args& args, void* memory) {
    BumpAllocator allocator(memory);
    const GemvMoe call = Describe(launcher, args, allocator);
    LaunchSliced(launcher, *args.experts, call,
                 allocator.Take<float>(Slices(args) * args.experts->down.outputs()),
                 args.segments[0]->addend, args.segments[0]->out);
  }
};

struct GemvKernel : FewTokens {
  static constexpr char kName[] = "cuda.fused_moe.streamed";

  // Slices need about a quarter of the SMs to read at the memory's rate, and half to widen at it.
  static ExpertdCode SupportsOn(const ExpertdDevice& device, const Args& args,
                                ExpertdError* reason) {
    const int share = args.experts->spec.format == EXPERTD_WEIGHTS_PLAIN ? 4 : 2;
    if (RunsHopperKernels(device) && SlicedKernel::Supports(args, reason) == EXPERTD_OK &&
        10 * share * SlicedKernel::Slices(args) >= 9 * device.properties.multiProcessorCount) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "the experts are wide enough to be sliced");
    }
    return Supports(args, reason);
  }

  static void Launch(Launcher& launcher, const Args& args, void* memory) {
    BumpAllocator allocator(memory);
    LaunchGemv(launcher, *args.experts, Describe(launcher, args, allocator),
               args.segments[0]->addend, args.segments[0]->out);
  }
};

struct ThinMmaKernel : FusedMoeKernel<kThinMmaRows, LaunchThinMma> {
  static constexpr char kName[] = "cuda.fused_moe.mma_thin";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    constexpr int kMeanRows = kThinMmaRows / 2;
    if (UnitsOf(args.experts->spec.format) == 1 &&
        Tokens(args) * TopK(args) <= kMeanRows * args.global_experts)
      return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED,
                "it is for 4-bit weights and up to %d tokens an expert", kMeanRows);
  }
};

struct NarrowMmaKernel : FusedMoeKernel<kNarrowMmaRows, LaunchNarrowMma> {
  static constexpr char kName[] = "cuda.fused_moe.mma_narrow";

  // With more, many experts would need a second tile, and so a second pass over their weights.
  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    constexpr int kMeanRows = kNarrowMmaRows / 2;
    if (Tokens(args) * TopK(args) <= kMeanRows * args.global_experts) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it is for up to %d tokens an expert", kMeanRows);
  }
};

struct WgmmaKernel : FusedMoeKernel<kWgmmaRows, LaunchWgmma>, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.wgmma";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    if (args.experts->spec.format == EXPERTD_WEIGHTS_PLAIN) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "the weights are quantised");
  }
};

struct Fp8WgmmaKernel : FusedMoeKernel<kFp8WgmmaRows, LaunchFp8Wgmma, true>, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.wgmma_fp8";

  // With fewer tokens reading the weights is the bound, and quantising would only cost accuracy.
  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    constexpr int kMeanRows = 32;
    const ExpertdExpertsSpec& spec = args.experts->spec;
    if (spec.format != EXPERTD_WEIGHTS_FP8 || spec.hidden % 128 != 0 ||
        spec.intermediate % 128 != 0) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED,
                  "it takes FP8 weights whose widths are multiples of 128");
    }
    if (spec.group_rows == 1 && spec.group_columns != 0) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes scales by block or by whole row");
    }
    if (Tokens(args) * TopK(args) >= kMeanRows * args.global_experts) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it is for %d tokens an expert or more", kMeanRows);
  }
};

struct TallWgmmaKernel : FusedMoeKernel<kTallWgmmaRows, LaunchTallWgmma>, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.wgmma_tall";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    const ExpertdExpertsSpec& spec = args.experts->spec;
    if (UnitsOf(spec.format) == 1 && spec.dtype == EXPERTD_BF16 &&
        Tokens(args) * TopK(args) > kWideningWgmmaRows * args.global_experts)
      return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED,
                "it is for 4-bit weights, bf16, and over %d tokens an expert", kWideningWgmmaRows);
  }
};

struct WideningWgmmaKernel : FusedMoeKernel<kWideningWgmmaRows, LaunchWideningWgmma>, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.wgmma_widening";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    if (args.experts->spec.format != EXPERTD_WEIGHTS_PLAIN) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "the weights are not quantised");
  }
};

struct WideMmaKernel : FusedMoeKernel<kWideMmaRows, LaunchWideMma> {
  static constexpr char kName[] = "cuda.fused_moe.mma_wide";
};

}  // namespace

const ExpertdKernel* const* FusedMoeKernels() {
  return KernelList<GemvKernel, SlicedKernel, ThinMmaKernel, NarrowMmaKernel, WgmmaKernel,
                    Fp8WgmmaKernel, TallWgmmaKernel, WideningWgmmaKernel, WideMmaKernel>();
}

}  // namespace expertd::cuda
