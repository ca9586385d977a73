// FusedMoe: plan, gate and up GEMM with the activation, down GEMM, weighted sum.
//
// Nothing comes back to the host in between; the GEMMs read their tiles from the
// plan. A few tokens skip the plan (gemv_moe.cu). A long call runs as several batches, so that
// its scratch stays bounded.
//
// A kernel's Supports says only what it can run. preference.h chooses among those that can.

#include "kernels/abi/ops/fused_moe.h"

#include <algorithm>

#include "kernels/gpu/cuda/gatherer.cuh"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/moe/gemv_moe.cuh"
#include "kernels/gpu/cuda/moe/grouped_gemm.cuh"
#include "kernels/gpu/cuda/moe/preference.h"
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
  if (FormatTraitsOf(spec.format).quantised_activations == EXPERTD_ABSENT) return 0;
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
      .finished = scratch.finished,
      .first_panels = experts.gate_up.panels,
  };
  batch.ForEachPiece([&](const Piece& piece) {
    if (portable::moe::IsStaged(experts.spec, batch.args, piece.segment)) gemm.finished = nullptr;
  });
  launch_gemm(launcher, gemm);
  gemm.matrix = experts.down;
  gemm.first = false;
  gemm.out = scratch.y;
  gemm.out_stride = experts.down.outputs();
  launch_gemm(launcher, gemm);

  // Most of a larger y has been written back already.
  const bool cached = int64_t{scratch.shape.slots} * gemm.out_stride * 2 <= launcher.l2_bytes();
  Gatherer sums(launcher, Gatherer::Blocks::kIndependent);
  batch.ForEachPiece([&](const Piece& piece) {
    portable::WeightedSumOf<uint16_t>(sums, {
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
  sums.Flush();
}

int64_t Slots(const Args& args) { return Tokens(args) * TopK(args); }

// See sliced_moe.cu.
int64_t Slices(const Args& args) { return Slots(args) * args.experts->gate_up.panels; }

template <MoeKernel kKernel>
struct Listed {
  using Args = ExpertdFusedMoeArgs;

  static bool Preferred(const ExpertdDevice& device, const Args& args) {
    return IsPreferred(kKernel, {.format = FormatTraitsOf(args.experts->spec.format),
                                 .tokens = Tokens(args),
                                 .slots = Slots(args),
                                 .experts = args.global_experts,
                                 .slices = Slices(args),
                                 .multiprocessors = device.properties.multiProcessorCount});
  }
};

// `Gemm` is one of grouped_gemm.cuh.
template <MoeKernel kKernel, typename Gemm, bool kQuantises = false>
struct GemmKernel : Listed<kKernel> {
  static constexpr bool kQuantisesActivations = kQuantises;
  // The GEMMs with 16-bit operands all add 16 columns at a time, in order, to one f32 sum, and
  // mma.sync and wgmma round that sum alike.
  static constexpr uint8_t kMergeClass = kQuantises ? 2 : 1;

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    const FormatTraits& format = FormatTraitsOf(args.experts->spec.format);
    if (Gemm::Takes(format)) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes no %s weights", format.name);
  }

  static uint64_t ScratchBytes(const Args& args) {
    BumpAllocator counter(nullptr);
    const Scratch scratch(args, MaxBatchTokens(args), counter);
    return counter.bytes();
  }

  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    LaunchGemm* launch_gemm = nullptr;
    WithFormat(args.experts->spec.format, [&]<ExpertdWeightFormat kFormat>() {
      if constexpr (Gemm::Takes(FormatTraitsOf(kFormat)))
        launch_gemm = Gemm::template Launch<kFormat>;
    });
    // Equal batches: a short last one would read all the weights for few tokens.
    const int64_t tokens = Tokens(args),
                  size = CeilDiv(tokens, CeilDiv(tokens, MaxBatchTokens(args)));
    for (int64_t begin = 0; begin < tokens; begin += size) {
      RunBatch(launcher, {args, begin, std::min(begin + size, tokens)}, Gemm::kTileRows,
               launch_gemm, kQuantises, scratch);
    }
  }
};

// What the kernels without a plan share. They split a sum among warps, so their bits differ from
// the GEMMs', and their calls are never merged.
struct FewTokens {
  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    if (args.segment_count > 1 || Slots(args) > GemvMoe::kMaxSlots) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes one call of up to %d slots",
                  GemvMoe::kMaxSlots);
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
        .images = static_cast<const int32_t*>(args.images.data),
        .weighted = !args.weight_on_input,
        .h = scratch.h,
        .h_stride = args.experts->gate_up.outputs(),
    };
  }
};

struct SlicedKernel : Listed<MoeKernel::kSliced>, FewTokens, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.sliced";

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

struct GemvKernel : Listed<MoeKernel::kGemv>, FewTokens {
  static constexpr char kName[] = "cuda.fused_moe.streamed";

  static void Launch(Launcher& launcher, const Args& args, void* memory) {
    BumpAllocator allocator(memory);
    LaunchGemv(launcher, *args.experts, Describe(launcher, args, allocator),
               args.segments[0]->addend, args.segments[0]->out);
  }
};

struct ThinMmaKernel : GemmKernel<MoeKernel::kThinMma, ThinMma> {
  static constexpr char kName[] = "cuda.fused_moe.mma_thin";
};

struct NarrowMmaKernel : GemmKernel<MoeKernel::kNarrowMma, NarrowMma> {
  static constexpr char kName[] = "cuda.fused_moe.mma_narrow";
};

struct WgmmaKernel : GemmKernel<MoeKernel::kWgmma, PlainWgmma>, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.wgmma";
};

struct Fp8WgmmaKernel : GemmKernel<MoeKernel::kFp8Wgmma, Fp8Wgmma, /*kQuantises=*/true>,
                        HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.wgmma_fp8";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    if (const ExpertdCode code = GemmKernel::Supports(args, reason)) return code;
    const ExpertdExpertsSpec& spec = args.experts->spec;
    if (spec.hidden % 128 != 0 || spec.intermediate % 128 != 0) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "a width is not a multiple of 128");
    }
    if (Present(args.images)) {
      return Fail(reason, EXPERTD_UNAVAILABLE, "cached experts keep 16-bit activations");
    }
    if (spec.group_rows == 1 && spec.group_columns != 0) {
      return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes scales by block or by whole row");
    }
    return EXPERTD_OK;
  }
};

struct TallWgmmaKernel : GemmKernel<MoeKernel::kTallWgmma, TallWgmma>, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.wgmma_tall";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    if (const ExpertdCode code = GemmKernel::Supports(args, reason)) return code;
    if (args.experts->spec.dtype == EXPERTD_BF16) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes only bf16 activations");
  }
};

struct WideningWgmmaKernel : GemmKernel<MoeKernel::kWideningWgmma, WideningWgmma>, HopperOnly {
  static constexpr char kName[] = "cuda.fused_moe.wgmma_widening";
};

struct WideMmaKernel : GemmKernel<MoeKernel::kWideMma, WideMma> {
  static constexpr char kName[] = "cuda.fused_moe.mma_wide";
};

}  // namespace

const ExpertdKernel* const* FusedMoeKernels() {
  return KernelList<SlicedKernel, GemvKernel, ThinMmaKernel, NarrowMmaKernel, WgmmaKernel,
                    Fp8WgmmaKernel, TallWgmmaKernel, WideningWgmmaKernel, WideMmaKernel>();
}

}  // namespace expertd::cuda
