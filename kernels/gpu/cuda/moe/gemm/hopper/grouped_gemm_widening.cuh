// Hopper's grouped GEMM for quantised weights and 16-bit tokens. Weights are widened into
// registers, which wgmma takes as its row operand; that leaves room for 128 tokens' sums.
//
// A tall tile has 176, and so widens each weight less often. It has registers for only half a
// step's weights, and waits between the halves, which costs more than it saves in short tiles.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_GEMM_HOPPER_GROUPED_GEMM_WIDENING_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_GEMM_HOPPER_GROUPED_GEMM_WIDENING_CUH_

#include "kernels/gpu/cuda/moe/gemm/hopper/grouped_gemm_wgmma.cuh"

namespace expertd::cuda {

template <typename W, int kRows, int kRingStages>
struct Widening : WgmmaShape<W, kRows, 16, kRingStages> {
  using Sums = float[kRows / 8][4];

  // A step is widened while the other warpgroup multiplies.
  template <int kTokens>
  EXPERTD_DEVICE static void Multiply(const ImageMatrix& matrix, int group,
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
        if (kRows == TallWgmma::kTileRows && half == 0) AwaitWgmmas<0>();
      }
      AwaitWgmmas<0>();
      Settle(top);
      Settle(bottom);
      Release(ring.empty());
    }
    if (W::kScalesSums) units.Change({1, 1, 1, 1}, top, bottom, kTokens / 8);
  }
};

template <ExpertdWeightFormat kFormat>
void WideningWgmma::Launch(Launcher& launcher, const GroupedGemm& gemm) {
  WithWeights<kFormat>(gemm.dtype, [&]<typename W>(W) {
    LaunchPersistent<PanelEach<Widening<W, kTileRows, W::kTraits.bits == 4 ? 8 : 6>>>(launcher,
                                                                                      gemm);
  });
}

template <ExpertdWeightFormat kFormat>
void TallWgmma::Launch(Launcher& launcher, const GroupedGemm& gemm) {
  using W = Weights<EXPERTD_BF16, kFormat>;
  LaunchPersistent<PanelEach<Widening<W, kTileRows, 7>>>(launcher, gemm);
}

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_GEMM_HOPPER_GROUPED_GEMM_WIDENING_CUH_
