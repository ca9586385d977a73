// From packed weights (abi/base/image.h), staged in shared memory, to the tensor cores' operands.
// What differs between formats is in decoders.cuh.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_WEIGHTS_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_WEIGHTS_CUH_

#include <cstdint>

#include "kernels/gpu/common/experts.h"
#include "kernels/gpu/cuda/moe/decoders.cuh"
#include "kernels/gpu/cuda/ptx/mma.cuh"
#include "kernels/gpu/cuda/wave.cuh"
#include "kernels/gpu/portable/base/element.h"

namespace expertd::cuda {

// Where a GEMM scales its sums, it keeps each member's in units of the current scale, and converts
// them when that changes.
struct SumUnits {
  template <int kBlocks>
  EXPERTD_DEVICE void Change(float4 next, float (&top)[kBlocks][4], float (&bottom)[kBlocks][4],
                             int blocks = kBlocks) {
    const float4 ratio = {__fdividef(now.x, next.x), __fdividef(now.y, next.y),
                          __fdividef(now.z, next.z), __fdividef(now.w, next.w)};
    now = next;
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      if (i / 4 >= blocks) break;
      // Rounded here: were it fused with the bias's addition in some GEMMs, their bits would
      // differ.
      top[i / 4][i % 4] = __fmul_rn(top[i / 4][i % 4], i % 4 < 2 ? ratio.x : ratio.y);
      bottom[i / 4][i % 4] = __fmul_rn(bottom[i / 4][i % 4], i % 4 < 2 ? ratio.z : ratio.w);
    }
  }

  float4 now = {};
};

template <ExpertdDType kType, ExpertdWeightFormat kFormat>
struct Weights : Decoder<kType, kFormat>, FloatPairs<kType> {
  static constexpr ExpertdDType kDType = kType;
  static constexpr FormatTraits kTraits = FormatTraitsOf(kFormat);
  static constexpr bool kPlain = !kTraits.quantised();
  static constexpr StepLayout kLayout = LayoutOf(kTraits).value();
  static constexpr int kUnits = UnitsOf(kLayout), kStepBytes = StepBytes(kLayout);
  // In shared memory, a step is followed by the record of each half, or by one that serves both.
  static constexpr int kRecords = kPlain ? 0 : kTraits.groups.columns % kStepColumns == 0 ? 1 : 2;
  static constexpr int kStagedBytes = kStepBytes + (kPlain ? 0 : 2 * kMaxRecordBytes);

  using Packed = PackedHalf<kUnits>;
  using Decoder<kType, kFormat>::kScalesSums;

  // Any 64 threads or more, numbered from 0, start copying a step's records to its stage.
  EXPERTD_DEVICE static void StageScales(const ImageMatrix& matrix, int expert, int panel, int step,
                                         uint32_t stage, int thread) {
    const int half = thread / 32, at = thread % 32 * 16;
    if (half >= kRecords || at >= matrix.record_bytes) return;
    CopyAsync(stage + kStepBytes + half * kMaxRecordBytes + at,
              matrix.Record(expert, panel, 2 * step + half) + at, 16);
  }

  EXPERTD_DEVICE static uint4 EntryInStage(const ImageMatrix& matrix, uint32_t stage, int half,
                                           int q) {
    return Weights::Entry(matrix, SharedPointer<char>(stage + kStepBytes + half * kMaxRecordBytes),
                          8 * q + Wave{}.lane() / 4);
  }

  // Of quantised weights.
  EXPERTD_DEVICE static Packed PackedInStage(uint32_t stage, int half, int q) {
    Packed packed;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const uint32_t at = stage + UnitOffset(kLayout, half, unit, 32 * q + Wave{}.lane());
      *reinterpret_cast<uint4*>(packed.units[unit]) =
          kLayout == StepLayout::kPieces ? LoadMatrices(at) : *SharedPointer<uint4>(at);
    }
    return packed;
  }

  EXPERTD_DEVICE static Fragments UnscaledFromStage(const ImageMatrix& matrix, uint32_t stage,
                                                    int half, int q) {
    return Weights::Widen(PackedInStage(stage, half, q), EntryInStage(matrix, stage, half, q));
  }

  // With the scales, unless those go on the sums.
  EXPERTD_DEVICE static Fragments FromStage(const ImageMatrix& matrix, uint32_t stage, int half,
                                            int q) {
    if constexpr (kPlain) {
      const int lane = Wave{}.lane();
      Fragments a;
#pragma unroll
      for (int member = 0; member < 4; member += 2) {
#pragma unroll
        for (int p = 0; p < 4; p += 2) {
          const uint4 m =
              LoadMatrices(stage + SwizzledOffset(16 * q + lane % 16, 4 * half + p + lane / 16) +
                           member * 32 * kRowBytes);
          a.pairs[member][p] = m.x, a.pairs[member + 1][p] = m.y;
          a.pairs[member][p + 1] = m.z, a.pairs[member + 1][p + 1] = m.w;
        }
      }
      return a;
    } else if constexpr (kScalesSums) {
      return UnscaledFromStage(matrix, stage, half, q);
    } else {
      return Weights::WidenScaled(PackedInStage(stage, half, q),
                                  EntryInStage(matrix, stage, half, q));
    }
  }

  EXPERTD_DEVICE static float4 ScalesOf(const uint4& entry) {
    return {Weights::Scale(entry, 0), Weights::Scale(entry, 1), Weights::Scale(entry, 2),
            Weights::Scale(entry, 3)};
  }

  // Whether the sums' units change at this step, and to what.
  EXPERTD_DEVICE static bool StartsUnit(const ImageMatrix& matrix, int step) {
    if constexpr (kTraits.global_scale) {
      return step == 0;
    } else if constexpr (kScalesSums) {
      constexpr int kGroupSteps = kTraits.groups.columns / kStepColumns;
      return step == 0 || (step % kGroupSteps == 0 && matrix.groups > 1);
    } else {
      return false;
    }
  }
  EXPERTD_DEVICE static float4 UnitInStage(const ImageMatrix& matrix, uint32_t stage, int q) {
    return ScalesOf(EntryInStage(matrix, stage, 0, q));
  }
};

// Calls function(Weights<dtype, kFormat>()), for a dtype that the format takes.
template <ExpertdWeightFormat kFormat, typename Function>
void WithWeights(ExpertdDType dtype, const Function& function) {
  if constexpr (FormatTraitsOf(kFormat).takes_f16) {
    if (dtype == EXPERTD_F16) return function(Weights<EXPERTD_F16, kFormat>());
  }
  function(Weights<EXPERTD_BF16, kFormat>());
}

// The same for the spec's format and dtype.
template <typename Function>
void WithWeights(const ExpertdExpertsSpec& spec, const Function& function) {
  WithFormat(spec.format,
             [&]<ExpertdWeightFormat kFormat>() { WithWeights<kFormat>(spec.dtype, function); });
}

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_WEIGHTS_CUH_
