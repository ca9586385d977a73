// From packed weights (experts.h) to the tensor cores' operands, for every format.
//
// Widening a value is exact. A 4-bit format's scale is then multiplied in, which for INT4
// rounds once. An FP8 scale has too many bits for that, so the sums are kept in units of
// the current scale instead, and are converted when it changes.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_WEIGHTS_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_WEIGHTS_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/gpu/cuda/moe/experts.h"
#include "kernels/gpu/cuda/ptx/mma.cuh"
#include "kernels/gpu/cuda/wave.cuh"
#include "kernels/gpu/portable/element.h"

namespace expertd::cuda {

// A lane's 16-bit values of half a step.
struct Fragments {
  // Of columns 16 * chunk on, for the panel's top or bottom rows.
  EXPERTD_DEVICE uint4 Operand(int chunk, int bottom) const {
    const uint32_t* const first = pairs[2 * bottom] + 2 * chunk;
    const uint32_t* const second = pairs[2 * bottom + 1] + 2 * chunk;
    return {first[0], second[0], first[1], second[1]};
  }

  uint32_t pairs[4][4];  // [member, pair]
};

// What each member's sums are counted in.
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

template <ExpertdDType kType, ExpertdWeightFormat kForm>
struct Weights {
  static constexpr ExpertdDType kDType = kType;
  static constexpr ExpertdWeightFormat kFormat = kForm;
  static constexpr bool kPlain = kFormat == EXPERTD_WEIGHTS_PLAIN;
  static constexpr int kUnits = UnitsOf(kFormat), kStepBytes = StepBytes(kFormat);
  // In shared memory, a step is followed by the record of each half, or with FP8 of both.
  static constexpr int kRecords = kPlain ? 0 : kFormat == EXPERTD_WEIGHTS_FP8 ? 1 : 2;
  static constexpr int kStagedBytes = kStepBytes + (kPlain ? 0 : 2 * kMaxRecordBytes);

  static constexpr bool kBf16 = kDType == EXPERTD_BF16;
  using Pair = std::conditional_t<kBf16, __nv_bfloat162, __half2>;

  EXPERTD_DEVICE static Pair AsPair(uint32_t bits) { return *reinterpret_cast<const Pair*>(&bits); }
  EXPERTD_DEVICE static uint32_t AsBits(Pair pair) {
    return *reinterpret_cast<const uint32_t*>(&pair);
  }

  // A lane's half of a step, as it is stored.
  struct Packed {
    alignas(16) uint32_t units[kUnits][4];
  };

  // A quad's entry of a record; INT4's zero points come third.
  EXPERTD_DEVICE static uint4 Entry(const PackedMatrix& matrix, const char* record, int quad) {
    if (kFormat == EXPERTD_WEIGHTS_FP8) {
      return reinterpret_cast<const uint4*>(record)[matrix.record_bytes > 16 ? quad : 0];
    }
    if (kFormat == EXPERTD_WEIGHTS_MXFP4) return {reinterpret_cast<const uint32_t*>(record)[quad]};
    const uint2 scales = reinterpret_cast<const uint2*>(record)[quad];
    return {scales.x, scales.y,
            matrix.zero_points ? reinterpret_cast<const uint32_t*>(record + 2 * kPanelRows)[quad]
                               : 0x08080808};
  }

  EXPERTD_DEVICE static float Scale(const uint4& entry, int member) {
    if (kFormat == EXPERTD_WEIGHTS_FP8) {
      return __uint_as_float(member < 2    ? (member == 0 ? entry.x : entry.y)
                             : member == 2 ? entry.z
                                           : entry.w);
    }
    return portable::Widen<Wave>(ScalePair(entry, member) & 0xffff, kDType);
  }

  // Without the scales, but for MXFP4's in `entry` if kScaled: those must be below 128.
  template <bool kScaled = false>
  EXPERTD_DEVICE static Fragments Widen(const Packed& packed, const uint4& entry) {
    Fragments a;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int member = i / 4, p = i % 4;
      if constexpr (kPlain) {
        a.pairs[member][p] = packed.units[member][p];
      } else if constexpr (kFormat == EXPERTD_WEIGHTS_FP8) {
        a.pairs[member][p] = WidenFp8(packed.units[member / 2][member % 2 * 2 + p / 2], p % 2);
      } else if constexpr (kFormat == EXPERTD_WEIGHTS_MXFP4) {
        const uint4 raised = {(kScaled ? entry.x : kUnitScales) + 0x7e7e7e7e};
        a.pairs[member][p] =
            Times(Mxfp4Bits(packed.units[0][member], p), ScalePair(raised, member));
      } else {
        a.pairs[member][p] = WidenInt4(packed.units[0][member], p, entry.z, member);
      }
    }
    return a;
  }

  // Any 64 threads or more, numbered from 0, start copying a step's records to its stage.
  EXPERTD_DEVICE static void StageScales(const PackedMatrix& matrix, int expert, int panel,
                                         int step, uint32_t stage, int thread) {
    const int half = thread / 32, at = thread % 32 * 16;
    if (half >= kRecords || at >= matrix.record_bytes) return;
    CopyAsync(stage + kStepBytes + half * kMaxRecordBytes + at,
              matrix.Record(expert, panel, 2 * step + half) + at, 16);
  }

  EXPERTD_DEVICE static uint4 EntryInStage(const PackedMatrix& matrix, uint32_t stage, int half,
                                           int q) {
    return Entry(matrix, SharedPointer<char>(stage + kStepBytes + half * kMaxRecordBytes),
                 8 * q + Wave{}.lane() / 4);
  }

  // Of quantised weights.
  EXPERTD_DEVICE static Packed PackedInStage(uint32_t stage, int half, int q) {
    Packed packed;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const uint32_t at = stage + UnitOffset(kFormat, half, unit, 32 * q + Wave{}.lane());
      *reinterpret_cast<uint4*>(packed.units[unit]) =
          kFormat == EXPERTD_WEIGHTS_FP8 ? LoadMatrices(at) : *SharedPointer<uint4>(at);
    }
    return packed;
  }

  EXPERTD_DEVICE static Fragments UnscaledFromStage(const PackedMatrix& matrix, uint32_t stage,
                                                    int half, int q) {
    return Widen(PackedInStage(stage, half, q),
                 kFormat == EXPERTD_WEIGHTS_INT4 ? EntryInStage(matrix, stage, half, q) : uint4{});
  }

  // With the scales, unless those are FP8's.
  EXPERTD_DEVICE static Fragments FromStage(const PackedMatrix& matrix, uint32_t stage, int half,
                                            int q) {
    const int lane = Wave{}.lane();
    Fragments a;
    if constexpr (kPlain) {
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
    } else {
      const Packed packed = PackedInStage(stage, half, q);
      if (kFormat == EXPERTD_WEIGHTS_FP8) return Widen(packed, {});
      const uint4 entry = EntryInStage(matrix, stage, half, q);
      if constexpr (kFormat == EXPERTD_WEIGHTS_MXFP4) {
        // Nearly every scale is small enough to share a multiplication with the bias's correction.
        const bool small = __all_sync(~0u, (entry.x & 0x80808080) == 0);
        a = Widen<true>(packed, {small ? entry.x : kUnitScales});
        if (small) return a;
      } else {
        a = Widen(packed, entry);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i)
        a.pairs[i / 4][i % 4] = Times(a.pairs[i / 4][i % 4], ScalePair(entry, i / 4));
    }
    return a;
  }

  // Whether the sums' units change at this step, and to what.
  EXPERTD_DEVICE static bool StartsUnit(const PackedMatrix& matrix, int step) {
    return kFormat == EXPERTD_WEIGHTS_FP8 && (step == 0 || (step % 2 == 0 && matrix.groups > 1));
  }
  EXPERTD_DEVICE static float4 UnitInStage(const PackedMatrix& matrix, uint32_t stage, int q) {
    return portable::BitCast<float4>(EntryInStage(matrix, stage, 0, q));
  }

 private:
  static constexpr uint32_t kUnitScales = 0x7f7f7f7f;  // Of MXFP4.

  EXPERTD_DEVICE static uint32_t Times(uint32_t a, uint32_t b) {
    return AsBits(__hmul2(AsPair(a), AsPair(b)));
  }

  // A member's 4-bit scale, in both halves.
  EXPERTD_DEVICE static uint32_t ScalePair(const uint4& entry, int member) {
    if (kFormat == EXPERTD_WEIGHTS_MXFP4)
      return __byte_perm(entry.x, 0, 0x4040 + 0x101 * member) << 7;
    return __byte_perm(member < 2 ? entry.x : entry.y, 0, member % 2 ? 0x3232 : 0x1010);
  }

  // A small float's bits become the low bits of the exponent and the high bits of the
  // mantissa, which keeps subnormals right. A power of two then corrects the bias.
  EXPERTD_DEVICE static uint32_t WidenFp8(uint32_t word, int upper) {
    uint32_t extended;  // Each byte below eight copies of its sign.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(upper ? 0xb3a2 : 0x9180));
    return kBf16 ? Times(extended << 4 & 0x87f087f0, 0x7b807b80)
                 : Times(extended << 7 & 0xbf80bf80, 0x5c005c00);
  }

  // The values over 2^126. panel_image.cc has placed the bits for this.
  EXPERTD_DEVICE static uint32_t Mxfp4Bits(uint32_t word, int p) {
    return p < 3 ? word << 3 * p & 0x81c081c0
                 : (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00c000c0);
  }

  // Where a float's last bit is worth 1, an integer can be written into its mantissa.
  EXPERTD_DEVICE static uint32_t WidenInt4(uint32_t word, int p, uint32_t zeros, int member) {
    constexpr uint32_t kBase = kBf16 ? 0x43004300 : 0x64006400;
    uint32_t raised;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(raised) : "r"(word >> 4 * p), "n"(kBase));
    return AsBits(
        __hsub2(AsPair(raised), AsPair(__byte_perm(zeros, kBase, 0x5050 + 0x101 * member))));
  }
};

// Calls function(Weights<dtype, format>()).
template <typename Function>
void WithWeights(ExpertdDType dtype, ExpertdWeightFormat format, Function function) {
  const auto with_dtype = [&]<ExpertdWeightFormat kFormat>() {
    dtype == EXPERTD_BF16 ? function(Weights<EXPERTD_BF16, kFormat>())
                          : function(Weights<EXPERTD_F16, kFormat>());
  };
  switch (format) {
    case EXPERTD_WEIGHTS_PLAIN:
      return with_dtype.template operator()<EXPERTD_WEIGHTS_PLAIN>();
    case EXPERTD_WEIGHTS_FP8:
      return with_dtype.template operator()<EXPERTD_WEIGHTS_FP8>();
    case EXPERTD_WEIGHTS_INT4:
      return with_dtype.template operator()<EXPERTD_WEIGHTS_INT4>();
    case EXPERTD_WEIGHTS_MXFP4:
      return function(Weights<EXPERTD_BF16, EXPERTD_WEIGHTS_MXFP4>());
  }
}

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_WEIGHTS_CUH_
