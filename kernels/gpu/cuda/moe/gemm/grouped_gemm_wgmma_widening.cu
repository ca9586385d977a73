// Hopper's grouped GEMM for quantised weights and 16-bit tokens. Weights are widened into
// registers, which wgmma takes as its row operand; that leaves room for 128 tokens' sums.
//
// A tall tile has 176, and so widens each weight less often. It has registers for only half a
// step's weights, and waits between the halves, which costs more than it saves in short tiles.

#include "kernels/gpu/cuda/moe/gemm/grouped_gemm_wgmma.cuh"

namespace expertd::cuda {
namespace {

template <typename W, int kRows, int kRingStages>
struct Widening : WgmmaShape<W, kRows, 16, kRingStages> {
  using Sums = float[kRows / 8][4];

  // A step is widened while the other warpgroup multiplies.
  template <int kTokens>
  EXPERTD_DEVICE static void Multiply(const PackedMatrix& matrix, int group,
                                      typename Widening::Ring& ring, Sums& top, Sums& bottom) {
    const int q = threadIdx.x / Wave::kWidth % 4;
    SumUnits units;
#pragma unroll 1
    for (int step = 0; step < matrix.steps; ++step, ring.Advance()) {
      ring.AwaitFull();
      FenceAsyncProxy();
      const uint32_t stage = ring.stage() + group * W::kStagedBytes;
      const uint64_t tokens = Descriptor(ring.stage() + Widening::kTokensOffset);
      if (W::StartsUnit(matrix, step))
        units.Change(W::UnitInStage(matrix, stage, q), top, bottom, kTokens / 8);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Fragments a = W::FromStage(matrix, stage, half, q);
        BeginWgmmas();
#pragma unroll
        for (int chunk = 0; chunk < 2; ++chunk) {
          const int piece = 4 * half + 2 * chunk, add = step > 0 || piece > 0;
          Wgmma<W::kDType, kTokens>(top, a.Operand(chunk, 0), tokens + piece, add);
          Wgmma<W::kDType, kTokens>(bottom, a.Operand(chunk, 1), tokens + piece, add);
        }
        CommitWgmmas();
        if (kRows == kTallWgmmaRows && half == 0) AwaitWgmmas<0>();
      }
      AwaitWgmmas<0>();
      Settle(top);
      Settle(bottom);
      Release(ring.empty());
    }
    if (W::kFormat == EXPERTD_WEIGHTS_FP8) units.Change({1, 1, 1, 1}, top, bottom, kTokens / 8);
  }
};

}  // namespace

void LaunchWideningWgmma(Launcher& launcher, const GroupedGemm& gemm) {
  WithWeights(gemm.dtype, gemm.matrix.format, [&]<typename W>(W) {
    using Loop = Widening<W, kWideningWgmmaRows, W::kUnits == 1 ? 8 : 6>;
    if constexpr (!W::kPlain) LaunchPersistent<PanelEach<Loop>>(launcher, gemm);
  });
}

void LaunchTallWgmma(Launcher& launcher, const GroupedGemm& gemm) {
  WithWeights(gemm.dtype, gemm.matrix.format, [&]<typename W>(W) {
    using Loop = Widening<W, kTallWgmmaRows, 7>;
    if constexpr (W::kUnits == 1 && W::kBf16) LaunchPersistent<PanelEach<Loop>>(launcher, gemm);
  });
}

}  // namespace expertd::cuda
