// Each weight format's way from its packed values (packed_matrix.h) to pairs of 16-bit floats.
//
// Widening a value is exact. A 4-bit format's scale is then multiplied in, which for INT4
// rounds once. An FP8 scale has too many bits for that, so a GEMM scales its sums instead.
//
// A Decoder<dtype, format> has:
//
//   kScalesSums                    Whether a GEMM scales its sums, and not the weights.
//   Entry(matrix, record, quad)    The quad's entry in a record of scales.
//   Scale(entry, member)           As a float.
//   Widen(packed, entry)           A lane's values of half a step, without their scales.
//   WidenScaled(packed, entry)     The same with them, if there are scales and not kScalesSums.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_DECODERS_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_DECODERS_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/gpu/cuda/moe/experts.h"
#include "kernels/gpu/cuda/wave.cuh"
#include "kernels/gpu/portable/base/element.h"

namespace expertd::cuda {

// A lane's half of a step, as it is stored.
template <int kUnits>
struct PackedHalf {
  alignas(16) uint32_t units[kUnits][4];
};

// A lane's 16-bit values of half a step.
struct Fragments {
  // From pair_of(member, p).
  template <typename Function>
  EXPERTD_DEVICE static Fragments Of(Function pair_of) {
    Fragments a;
#pragma unroll
    for (int i = 0; i < 16; ++i) a.pairs[i / 4][i % 4] = pair_of(i / 4, i % 4);
    return a;
  }

  // Of columns 16 * chunk on, for the panel's top or bottom rows.
  EXPERTD_DEVICE uint4 Operand(int chunk, int bottom) const {
    const uint32_t* const first = pairs[2 * bottom] + 2 * chunk;
    const uint32_t* const second = pairs[2 * bottom + 1] + 2 * chunk;
    return {first[0], second[0], first[1], second[1]};
  }

  uint32_t pairs[4][4];  // [member, pair]
};

// Two 16-bit floats in a word.
template <ExpertdDType kDType>
struct FloatPairs {
  static constexpr bool kBf16 = kDType == EXPERTD_BF16;
  using Pair = std::conditional_t<kBf16, __nv_bfloat162, __half2>;

  EXPERTD_DEVICE static Pair AsPair(uint32_t bits) { return *reinterpret_cast<const Pair*>(&bits); }
  EXPERTD_DEVICE static uint32_t AsBits(Pair pair) {
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
  EXPERTD_DEVICE static uint32_t Times(uint32_t a, uint32_t b) {
    return AsBits(__hmul2(AsPair(a), AsPair(b)));
  }
};

template <ExpertdDType kDType, ExpertdWeightFormat kFormat>
struct Decoder;

template <ExpertdDType kDType>
struct Decoder<kDType, EXPERTD_WEIGHTS_PLAIN> {
  static constexpr bool kScalesSums = false;

  EXPERTD_DEVICE static uint4 Entry(const PackedMatrix&, const char*, int) { return {}; }
  EXPERTD_DEVICE static float Scale(const uint4&, int) { return 1; }
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<4>& packed, const uint4&) {
    return Fragments::Of([&](int member, int p) { return packed.units[member][p]; });
  }
};

template <ExpertdDType kDType>
struct Decoder<kDType, EXPERTD_WEIGHTS_FP8> {
  static constexpr bool kScalesSums = true;

  EXPERTD_DEVICE static uint4 Entry(const PackedMatrix& matrix, const char* record, int quad) {
    return reinterpret_cast<const uint4*>(record)[matrix.record_bytes > 16 ? quad : 0];
  }
  EXPERTD_DEVICE static float Scale(const uint4& entry, int member) {
    return __uint_as_float(member < 2    ? (member == 0 ? entry.x : entry.y)
                           : member == 2 ? entry.z
                                         : entry.w);
  }
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<2>& packed, const uint4&) {
    return Fragments::Of([&](int member, int p) {
      return WidenPair(packed.units[member / 2][member % 2 * 2 + p / 2], p % 2);
    });
  }

 private:
  using Pairs = FloatPairs<kDType>;

  // A small float's bits become the low bits of the exponent and the high bits of the
  // mantissa, which keeps subnormals right. A power of two then corrects the bias.
  EXPERTD_DEVICE static uint32_t WidenPair(uint32_t word, int upper) {
    uint32_t extended;  // Each byte below eight copies of its sign.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(upper ? 0xb3a2 : 0x9180));
    return Pairs::kBf16 ? Pairs::Times(extended << 4 & 0x87f087f0, 0x7b807b80)
                        : Pairs::Times(extended << 7 & 0xbf80bf80, 0x5c005c00);
  }
};

template <>
struct Decoder<EXPERTD_BF16, EXPERTD_WEIGHTS_MXFP4> {
  static constexpr bool kScalesSums = false;

  EXPERTD_DEVICE static uint4 Entry(const PackedMatrix&, const char* record, int quad) {
    return {reinterpret_cast<const uint32_t*>(record)[quad]};
  }
  EXPERTD_DEVICE static float Scale(const uint4& entry, int member) {
    return portable::Widen<Wave>(ScalePair(entry.x, member) & 0xffff, EXPERTD_BF16);
  }
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<1>& packed, const uint4&) {
    return WidenBy(packed, kUnitScales);
  }
  EXPERTD_DEVICE static Fragments WidenScaled(const PackedHalf<1>& packed, const uint4& entry) {
    // Nearly every scale is small enough to share a multiplication with the bias's correction.
    const bool small = __all_sync(~0u, (entry.x & 0x80808080) == 0);
    const Fragments a = WidenBy(packed, small ? entry.x : kUnitScales);
    if (small) return a;
    return Fragments::Of([&](int member, int p) {
      return Pairs::Times(a.pairs[member][p], ScalePair(entry.x, member));
    });
  }

 private:
  using Pairs = FloatPairs<EXPERTD_BF16>;
  static constexpr uint32_t kUnitScales = 0x7f7f7f7f;

  // A member's scale, in both halves of a word.
  EXPERTD_DEVICE static uint32_t ScalePair(uint32_t scales, int member) {
    return __byte_perm(scales, 0, 0x4040 + 0x101 * member) << 7;
  }

  // Pair p's values over 2^126. panel_image.cc has placed the bits for this.
  EXPERTD_DEVICE static uint32_t Bits(uint32_t word, int p) {
    return p < 3 ? word << 3 * p & 0x81c081c0
                 : (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00c000c0);
  }

  // Each byte of `scales` is below 128.
  EXPERTD_DEVICE static Fragments WidenBy(const PackedHalf<1>& packed, uint32_t scales) {
    return Fragments::Of([&](int member, int p) {
      return Pairs::Times(Bits(packed.units[0][member], p), ScalePair(scales + 0x7e7e7e7e, member));
    });
  }
};

template <ExpertdDType kDType>
struct Decoder<kDType, EXPERTD_WEIGHTS_INT4> {
  static constexpr bool kScalesSums = false;

  // Two words of scales, and one of zero points.
  EXPERTD_DEVICE static uint4 Entry(const PackedMatrix& matrix, const char* record, int quad) {
    const uint2 scales = reinterpret_cast<const uint2*>(record)[quad];
    return {scales.x, scales.y,
            matrix.zero_points ? reinterpret_cast<const uint32_t*>(record + 2 * kPanelRows)[quad]
                               : kDefaultZeros};
  }
  EXPERTD_DEVICE static float Scale(const uint4& entry, int member) {
    return portable::Widen<Wave>(ScalePair(entry, member) & 0xffff, kDType);
  }
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<1>& packed, const uint4& entry) {
    return Fragments::Of(
        [&](int member, int p) { return WidenPair(packed.units[0][member], p, entry.z, member); });
  }
  EXPERTD_DEVICE static Fragments WidenScaled(const PackedHalf<1>& packed, const uint4& entry) {
    const Fragments a = Widen(packed, entry);
    return Fragments::Of([&](int member, int p) {
      return Pairs::Times(a.pairs[member][p], ScalePair(entry, member));
    });
  }

 private:
  using Pairs = FloatPairs<kDType>;
  static constexpr uint32_t kDefaultZeros =
      0x01010101 * FormatTraitsOf(EXPERTD_WEIGHTS_INT4).default_zero;

  // A member's scale, in both halves of a word.
  EXPERTD_DEVICE static uint32_t ScalePair(const uint4& entry, int member) {
    return __byte_perm(member < 2 ? entry.x : entry.y, 0, member % 2 ? 0x3232 : 0x1010);
  }

  // Where a float's last bit is worth 1, an integer can be written into its mantissa.
  EXPERTD_DEVICE static uint32_t WidenPair(uint32_t word, int p, uint32_t zeros, int member) {
    constexpr uint32_t kBase = Pairs::kBf16 ? 0x43004300 : 0x64006400;
    uint32_t raised;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(raised) : "r"(word >> 4 * p), "n"(kBase));
    return Pairs::AsBits(__hsub2(
        Pairs::AsPair(raised), Pairs::AsPair(__byte_perm(zeros, kBase, 0x5050 + 0x101 * member))));
  }
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_DECODERS_CUH_
