// Project without matrix instructions, for any dtypes. A wave owns 4 tokens by 4
// outputs and its lanes share out the columns, so a sum's order depends on H alone.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_PROJECT_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_PROJECT_H_

#include <cmath>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/project.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

// Adds the bias and the addend to out[token, n]'s product, and stores it.
template <typename Wave>
EXPERTD_DEVICE void StoreProjected(const ExpertdProjectArgs& args, int64_t token, int64_t n,
                                   float value) {
  if (token >= args.out.shape[0] || n >= args.out.shape[1]) return;
  if (Present(args.bias)) value += static_cast<const float*>(args.bias.data)[n];
  if (Present(args.addend)) {
    value += static_cast<const float*>(args.addend.data)[token * args.addend.strides[0] + n];
  }
  StoreFloat<Wave>(args.out.data, args.out.dtype, token * args.out.strides[0] + n, value);
}

struct ProjectBody {
  static constexpr int kThreads = 128;
  static constexpr int kSide = 4;
  using Local = NoLocal;

  ExpertdProjectArgs args;

  // Rows past the end repeat the last, and their results are not stored.
  template <typename Wave>
  EXPERTD_DEVICE static float At(const ExpertdTensor& matrix, int64_t row, int64_t column) {
    row = row < matrix.shape[0] ? row : matrix.shape[0] - 1;
    return LoadFloat<Wave>(matrix.data, matrix.dtype, row * matrix.strides[0] + column);
  }

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int64_t across = CeilDiv(args.out.shape[1], kSide);
    const int64_t tile = int64_t{wave.block()} * (kThreads / Wave::kWidth) + WaveInBlock(wave);
    const int64_t token = tile / across * kSide, n = tile % across * kSide;
    const int64_t hidden = args.x.shape[1];

    float sums[kSide][kSide] = {}, squares[kSide] = {};
#pragma unroll 2
    for (int64_t column = wave.lane(); column < hidden; column += Wave::kWidth) {
      float weights[kSide];
#pragma unroll
      for (int j = 0; j < kSide; ++j) weights[j] = At<Wave>(args.weight, n + j, column);
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        const float x = At<Wave>(args.x, token + i, column);
        squares[i] = fmaf(x, x, squares[i]);
#pragma unroll
        for (int j = 0; j < kSide; ++j) sums[i][j] = fmaf(x, weights[j], sums[i][j]);
      }
    }

    // Lane i * kSide + j keeps that element.
    float value = 0, square = 0;
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const float row_square = SumAcross<Wave::kWidth>(wave, squares[i]);
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        const float sum = SumAcross<Wave::kWidth>(wave, sums[i][j]);
        if (wave.lane() == i * kSide + j) value = sum, square = row_square;
      }
    }
    if (wave.lane() >= kSide * kSide) return;
    if (args.rms_epsilon > 0) value /= sqrtf(square / hidden + args.rms_epsilon);
    StoreProjected<Wave>(args, token + wave.lane() / kSide, n + wave.lane() % kSide, value);
  }
};

struct ProjectKernel {
  using Args = ExpertdProjectArgs;
  static constexpr char kName[] = "portable.project";

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* /*scratch*/) {
    const int64_t tiles = CeilDiv(args.out.shape[0], ProjectBody::kSide) *
                          CeilDiv(args.out.shape[1], ProjectBody::kSide);
    launcher.Run(CeilDiv(tiles, ProjectBody::kThreads / Launcher::kWidth), ProjectBody{args});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_ROUTING_PROJECT_H_
