// The mma.sync GEMM for FP8 tokens (quantise_rows.cuh), on cards that have FP8 tensor cores and no
// wgmma.
//
// A stage is 128 columns, which share their scales. A warp decodes its 64 rows of those at once. It
// multiplies them by eight tokens at a time from zero, since the FP8 tensor cores keep few bits of
// a sum, and then scales that and adds it in f32. Three stages of 96 tokens fill an SM's 99 KB.

#include "kernels/gpu/cuda/moe/fp8_decoders.cuh"
#include "kernels/gpu/cuda/moe/gemm/grouped_gemm_mma.cuh"
#include "kernels/gpu/cuda/moe/quantise_rows.cuh"

namespace expertd::cuda {
namespace {

template <typename S>
struct Fp8Warp;

// A stage has two steps with their records, a row for each token, and each token's scale.
template <ExpertdWeightFormat kFormat>
struct Fp8Shape {
  using W = Weights<EXPERTD_BF16, kFormat>;
  using Warp = Fp8Warp<Fp8Shape>;
  static constexpr int kTileRows = Fp8Mma::kTileRows, kTileUnit = portable::kTileUnit;
  static constexpr int kGroups = 2, kWarpTokens = kTileRows / kGroups;
  static constexpr int kStages = 3, kResidentBlocks = 2;
  static constexpr int kStageSteps = 2, kStepBytes = W::kStagedBytes;
  static constexpr int kTokensOffset = kStageSteps * kStepBytes;
  static constexpr int kScalesOffset = kTokensOffset + kTileRows * kRowBytes;
  static constexpr int kStageBytes = kScalesOffset + kTileRows * sizeof(float);
  static constexpr int kSharedBytes = kStages * kStageBytes;
};

template <typename S>
struct Fp8Warp {
  using Decoder = Fp8Decoder<S::W::kTraits.format>;

  struct Tokens : TokenLoader<S::kTileRows> {
    EXPERTD_DEVICE Tokens(const GroupedGemm& gemm, const portable::Work& work, int thread)
        : TokenLoader<S::kTileRows>(gemm, work, thread),
          scales(reinterpret_cast<const char*>(RowOf(gemm, work, thread)) +
                 QuantisedScalesAt(gemm.matrix.columns)) {}

    EXPERTD_DEVICE void LoadStage(int first, int /*steps*/, uint32_t stage,
                                  bool /*whole*/ = false) const {
      this->LoadWhole(first / 2, stage + S::kTokensOffset);
      if (threadIdx.x < S::kTileRows)
        CopyWordAsync(stage + S::kScalesOffset + 4 * threadIdx.x, scales + first / 2 * 4);
    }

    const char* scales;
  };

  EXPERTD_DEVICE Fp8Warp(const ImageMatrix& matrix, const portable::Work& work, int first_q,
                         int first_token)
      : first_q(first_q),
        first_token(first_token),
        decoders{{matrix, {work.expert, work.part, first_q}},
                 {matrix, {work.expert, work.part, first_q + 1}}} {
    Decoder::Prepare();
  }

  // `tokens` is how many of its own the tile has.
  EXPERTD_DEVICE void MultiplyStage(const ImageMatrix& matrix, uint32_t stage, int first,
                                    int tokens) {
    Fp8Fragments a[S::kGroups][4] = {};  // Zeros for a step that the panel lacks.
    float4 units[S::kGroups];
#pragma unroll
    for (int i = 0; i < S::kGroups; ++i) {
      units[i] = decoders[i].Unit(matrix, stage);
#pragma unroll
      for (int half = 0; half < 4; ++half) {
        if (half < 2 || first + 1 < matrix.steps)
          a[i][half] = decoders[i].Decode(matrix, stage + half / 2 * S::kStepBytes, half % 2);
      }
    }
    const int lane = Wave{}.lane();
#pragma unroll
    for (int n = 0; n < S::kWarpTokens / 8; ++n) {
      if (n % 2 == 0 && 8 * n >= tokens) break;
      const int token = first_token + 8 * n;
      float dots[S::kGroups][2][4] = {};
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint4 b = LoadMatrices(stage + S::kTokensOffset +
                                     SwizzledOffset(token + lane % 8, 4 * step + lane / 8));
#pragma unroll
        for (int i = 0; i < 2 * S::kGroups; ++i)
          MmaFp8(dots[i / 2][i % 2], a[i / 2][2 * step].Operand(i % 2), b.x, b.y);
#pragma unroll
        for (int i = 0; i < 2 * S::kGroups; ++i)
          MmaFp8(dots[i / 2][i % 2], a[i / 2][2 * step + 1].Operand(i % 2), b.z, b.w);
      }
      const float2 by_token = SharedPointer<float2>(stage + S::kScalesOffset)[token / 2 + lane % 4];
#pragma unroll
      for (int i = 0; i < 8 * S::kGroups; ++i) {
        const float4& unit = units[i / 8];
        const float by_row[] = {unit.x, unit.y, unit.z, unit.w};
        float& sum = sums[i / 8][i / 4 % 2][n][i % 4];
        sum = fmaf(dots[i / 8][i / 4 % 2][i % 4] * (i % 2 == 0 ? by_token.x : by_token.y),
                   by_row[i / 2 % 4], sum);
      }
    }
  }

  EXPERTD_DEVICE void Store(const GroupedGemm& gemm, const portable::Work& work) {
#pragma unroll
    for (int i = 0; i < S::kGroups; ++i) {
      StoreQuads<EXPERTD_BF16>(gemm, work, work.part, first_q + i, first_token, sums[i][0],
                               sums[i][1]);
    }
  }

  int first_q, first_token;
  Decoder decoders[S::kGroups];
  float sums[S::kGroups][2][S::kWarpTokens / 8][4] = {};  // [quad group, top or bottom, 8 tokens]
};

}  // namespace

template <ExpertdWeightFormat kFormat>
void Fp8Mma::Launch(Launcher& launcher, const GroupedGemm& gemm) {
  if constexpr (kBuilt) LaunchMma<Fp8Shape<kFormat>>(launcher, gemm);
}

template void Fp8Mma::Launch<EXPERTD_WEIGHTS_FP8>(Launcher&, const GroupedGemm&);
template void Fp8Mma::Launch<EXPERTD_WEIGHTS_INT4>(Launcher&, const GroupedGemm&);
template void Fp8Mma::Launch<EXPERTD_WEIGHTS_MXFP4>(Launcher&, const GroupedGemm&);

}  // namespace expertd::cuda
