// Project on tensor cores.
//
// A router is too narrow to fill the GPU with tiles, so a block's eight warps
// share out the columns instead, 32 at a time, load operands straight into
// registers, and add their sums in warp order. The tile grows with the batch but
// that split never changes, so neither do a token's bits.

#ifndef EXPERTD_KERNELS_GPU_CUDA_ROUTING_PROJECT_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_ROUTING_PROJECT_CUH_

#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/cuda/ptx/mma.cuh"
#include "kernels/gpu/portable/routing/project.h"

namespace expertd::cuda {

inline ExpertdCode SupportsOnTensorCores(const ExpertdProjectArgs& args, ExpertdError* reason) {
  if (args.weight.dtype == args.x.dtype && args.rms_epsilon <= 0) return EXPERTD_OK;
  return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes no f32 weights and does not normalise");
}

// Picks the tile size that suits `args`, which the kernel must support.
void LaunchProject(Launcher& launcher, const ExpertdProjectArgs& args);

inline bool HasAlignedRows(const ExpertdProjectArgs& args) {
  return portable::RowsAligned(args.x, 16) && portable::RowsAligned(args.weight, 16) &&
         args.x.shape[1] % 8 == 0;
}

// Rows past the end repeat the last, and their results are not stored.
EXPERTD_DEVICE const uint16_t* Row(const ExpertdTensor& matrix, int64_t row) {
  return static_cast<const uint16_t*>(matrix.data) +
         min(row, matrix.shape[0] - 1) * matrix.strides[0];
}

// Eight columns, and zeros past the row's end.
template <bool kAligned>
EXPERTD_DEVICE uint4 LoadColumns(const uint16_t* row, int column, int columns) {
  if constexpr (kAligned) {
    return column < columns ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
  } else {
    const auto at = [&](int i) -> uint32_t { return column + i < columns ? row[column + i] : 0; };
    return {at(0) | at(1) << 16, at(2) | at(3) << 16, at(4) | at(5) << 16, at(6) | at(7) << 16};
  }
}

// A block makes 16 * kM outputs of 8 * kN tokens.
template <ExpertdDType kDType, int kM, int kN, bool kAligned>
struct ProjectBody {
  static constexpr int kWarps = 8, kWarpColumns = 32;
  static constexpr int kThreads = kWarps * Wave::kWidth;
  static constexpr int kOutputs = 16 * kM, kTokens = 8 * kN;
  static constexpr int kUnroll = kAligned && kM == 1 ? 8 : 1;
  static constexpr int kResidentBlocks = kUnroll > 1 ? 1 : 0;  // Leaves registers for the loads.
  struct Local {
    float sums[kWarps][kTokens][16 + 4];  // Padded against bank conflicts.
  };

  ExpertdProjectArgs args;

  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int across = CeilDiv(args.out.shape[1], kOutputs);
    const int token = wave.block() / across * kTokens, output = wave.block() % across * kOutputs;
    const int warp = portable::WaveInBlock(wave), g = wave.lane() / 4, t = wave.lane() % 4;
    const int columns = args.x.shape[1];

    const uint16_t *weight_rows[2 * kM], *x_rows[kN];
    for (int m = 0; m < 2 * kM; ++m) weight_rows[m] = Row(args.weight, output + 8 * m + g);
    for (int n = 0; n < kN; ++n) x_rows[n] = Row(args.x, token + 8 * n + g);

    // A product does not care in which order the columns come, so long as both
    // operands agree, so a lane's 16 contiguous bytes serve as two fragments.
    float sums[kM][kN][4] = {};
    for (int base = warp * kWarpColumns; base < columns; base += kUnroll * kWarps * kWarpColumns) {
      uint4 w[kUnroll][2 * kM], x[kUnroll][kN];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const int column = base + u * kWarps * kWarpColumns + 8 * t;
        for (int m = 0; m < 2 * kM; ++m)
          w[u][m] = LoadColumns<kAligned>(weight_rows[m], column, columns);
        for (int n = 0; n < kN; ++n) x[u][n] = LoadColumns<kAligned>(x_rows[n], column, columns);
      }
      // Without this the compiler moves each load down to its use, and waits for memory each time.
      if constexpr (kUnroll > 1) wave.SyncWave();
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
        for (int m = 0; m < kM; ++m) {
          const uint4 top = w[u][2 * m], bottom = w[u][2 * m + 1];
#pragma unroll
          for (int n = 0; n < kN; ++n) {
            Mma<kDType>(sums[m][n], {top.x, bottom.x, top.y, bottom.y}, x[u][n].x, x[u][n].y);
            Mma<kDType>(sums[m][n], {top.z, bottom.z, top.w, bottom.w}, x[u][n].z, x[u][n].w);
          }
        }
      }
    }

#pragma unroll
    for (int m = 0; m < kM; ++m) {
#pragma unroll
      for (int i = 0; i < 4 * kN; ++i) {
        local.sums[warp][i / 4 * 8 + 2 * t + i % 2][g + i % 4 / 2 * 8] = sums[m][i / 4][i % 4];
      }
      wave.Barrier();
      for (int i = wave.thread(); i < kTokens * 16; i += kThreads) {
        float sum = 0;
        for (int from = 0; from < kWarps; ++from) sum += local.sums[from][i / 16][i % 16];
        portable::StoreProjected<Wave>(args, token + i / 16, output + 16 * m + i % 16, sum);
      }
      wave.Barrier();
    }
  }
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_ROUTING_PROJECT_CUH_
