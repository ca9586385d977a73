// Activations as the FP8 GEMM reads them. A row is its e4m3fn values and then an f32 scale for
// each 128. Each 16 values are in the order in which lanes hold the weights (abi/base/image.h).

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_QUANTISE_ROWS_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_QUANTISE_ROWS_CUH_

#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/base/fp8.h"

namespace expertd::cuda {

// Rows start on a cache line.
EXPERTD_HOST_DEVICE constexpr int64_t QuantisedPitch(int64_t columns) {
  return RoundUp(columns + columns / EXPERTD_KEY_GROUP * 4, 128);
}

inline constexpr float kLeastAmax = 1e-10f;

struct QuantiseRowsBody {
  static constexpr int kThreads = 256;
  using Local = portable::NoLocal;

  ExpertdTensor from;  // [rows, a multiple of 128]
  char* to;

  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int64_t columns = from.shape[1];
    const portable::GroupLane at =
        portable::GroupLaneOf<kThreads>(wave, columns / EXPERTD_KEY_GROUP);
    const bool live = at.row < from.shape[0];
    portable::FloatRun run = {}, ordered;
    if (live)
      run = portable::LoadRun<Wave>(from.data, from.dtype,
                                    at.row * from.strides[0] + at.run() * kKeyRun);
#pragma unroll
    for (int i = 0; i < kKeyRun; ++i)
      ordered.values[i] = run.values[i / 2 % 2 * 8 + i / 4 * 2 + i % 2];
    const portable::QuantisedRun quantised =
        portable::QuantiseGroup(wave, ordered, {EXPERTD_F8_E4M3FN, kLeastAmax, /*ue8m0=*/false});
    if (!live) return;
    char* const row = to + at.row * QuantisedPitch(columns);
    reinterpret_cast<portable::Words<4>*>(row)[at.run()] = quantised.values;
    if (at.lane == 0) reinterpret_cast<float*>(row + columns)[at.group] = quantised.scale;
  }
};

inline void QuantiseRows(Launcher& launcher, const ExpertdTensor& from, char* to) {
  const int64_t groups = from.shape[0] * (from.shape[1] / EXPERTD_KEY_GROUP);
  launcher.Run(portable::BlocksForGroups<QuantiseRowsBody::kThreads>(groups),
               QuantiseRowsBody{from, to});
}

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_QUANTISE_ROWS_CUH_
