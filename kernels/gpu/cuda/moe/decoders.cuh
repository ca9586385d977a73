// Each weight format's way from its packed values (abi/base/image.h) to pairs of 16-bit floats.
//
// Widening a value is exact. Its scale is then multiplied in, which for integers rounds once. An
// f32 scale has too many bits for that, so a GEMM scales its sums instead. For NVFP4 that is the
// global scale, and the groups' scales count as part of the values.
//
// A Decoder<dtype, format> has:
//
//   kScalesSums                    Whether a GEMM scales its sums, and not the weights.
//   Entry(matrix, record, quad)    The quad's entry in a record of scales.
//   Scale(entry, member)           As a float.
//   Widen(packed, entry)           A lane's values of half a step, without their scales.
//   WidenScaled(packed, entry)     The same with them, unless kScalesSums. MXFP4 adds Raises.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_DECODERS_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_DECODERS_CUH_

#include <cstdint>
#include <type_traits>

#include "kernels/abi/base/fp8.h"
#include "kernels/gpu/common/experts.h"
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
  // The float whose last bit is worth 1, so that an integer can be written into its mantissa.
  static constexpr uint32_t kIntegers = kBf16 ? 0x43004300 : 0x64006400;
  using Pair = std::conditional_t<kBf16, __nv_bfloat162, __half2>;

  EXPERTD_DEVICE static Pair AsPair(uint32_t bits) { return *reinterpret_cast<const Pair*>(&bits); }
  EXPERTD_DEVICE static uint32_t AsBits(Pair pair) {
    return *reinterpret_cast<const uint32_t*>(&pair);
  }
  EXPERTD_DEVICE static uint32_t Times(uint32_t a, uint32_t b) {
    return AsBits(__hmul2(AsPair(a), AsPair(b)));
  }
  // One half of a word in both. The instruction that reads it does that at no cost.
  EXPERTD_DEVICE static uint32_t Both(uint32_t bits, int half) {
    const Pair pair = AsPair(bits);
    if constexpr (kBf16) {
      return AsBits(half == 0 ? __low2bfloat162(pair) : __high2bfloat162(pair));
    } else {
      return AsBits(half == 0 ? __low2half2(pair) : __high2half2(pair));
    }
  }
  EXPERTD_DEVICE static uint32_t Minus(uint32_t a, uint32_t b) {
    return AsBits(__hsub2(AsPair(a), AsPair(b)));
  }
};

// The encodings of values. Each gives pair p of a member, from that member's bits of half a step.

template <ExpertdDType kDType>
struct ByteValues {
  using Pairs = FloatPairs<kDType>;

  EXPERTD_DEVICE static uint32_t Word(const PackedHalf<2>& packed, int member, int p) {
    return packed.units[member / 2][member % 2 * 2 + p / 2];
  }

  // A small float's bits become the low bits of the exponent and the high bits of the
  // mantissa, which keeps subnormals right. A power of two then corrects the bias.
  EXPERTD_DEVICE static uint32_t E4m3(const PackedHalf<2>& packed, int member, int p) {
    uint32_t extended;  // Each byte below eight copies of its sign.
    asm("prmt.b32 %0, %1, 0, %2;"
        : "=r"(extended)
        : "r"(Word(packed, member, p)), "r"(p % 2 ? 0xb3a2 : 0x9180));
    return Pairs::kBf16 ? Pairs::Times(extended << 4 & 0x87f087f0, 0x7b807b80)
                        : Pairs::Times(extended << 7 & 0xbf80bf80, 0x5c005c00);
  }

  // A byte is its low seven bits less its top bit. Added to 0x4300, that bit makes 256 of 128.
  EXPERTD_DEVICE static uint32_t Int8(const PackedHalf<2>& packed, int member, int p) {
    const uint32_t both =
        __byte_perm(Word(packed, member, p), Pairs::kIntegers, p % 2 ? 0x5352 : 0x5150);
    return Pairs::Minus(both & 0xff7fff7f, both & 0xff80ff80);
  }
};

// Of a quad's four bytes, those of a member and its neighbour, each below the byte `above`.
EXPERTD_DEVICE uint32_t BytesAsHalves(uint32_t bytes, int member, uint32_t above = 0) {
  return __byte_perm(bytes, above, member < 2 ? 0x4140 : 0x4342);
}

// The e2m1 values over 2^126 in bf16, or over 2^14 in f16.
template <ExpertdDType kDType>
EXPERTD_DEVICE uint32_t TinyE2m1(const PackedHalf<1>& packed, int member, int p) {
  const int nibble = NibbleOfPair(p), low = nibble % 2 * 4;
  const uint32_t word = packed.units[0][member] >> nibble / 2 * 8;
  if constexpr (kDType == EXPERTD_BF16) {
    // One multiplication makes two copies: one with the sign in place, and one with the rest.
    return (word & 0x000f000f << low) * (0x1040 >> low) & 0x81c081c0;
  } else {
    return (word << (12 - low) & 0x80008000) | (word << (9 - low) & 0x0e000e00);
  }
}

// The encodings of scales that are multiplied into the weights. ScalePair has a member's scale in
// both halves of a word.

struct E8m0Scales {
  static constexpr bool kScalesSums = false;

  EXPERTD_DEVICE static uint4 Entry(const ImageMatrix&, const char* record, int quad) {
    return {reinterpret_cast<const uint32_t*>(record)[quad]};
  }
  EXPERTD_DEVICE static float Scale(const uint4& entry, int member) {
    return portable::Widen<Wave>(ScalePair(entry.x, member) & 0xffff, EXPERTD_BF16);
  }
  // In bf16.
  EXPERTD_DEVICE static uint32_t ScalePair(uint32_t scales, int member) {
    return FloatPairs<EXPERTD_BF16>::Both(BytesAsHalves(scales, member) << 7, member % 2);
  }
};

// Scales of the activations' dtype. A quad's four are the first two words of its entry.
template <ExpertdDType kDType>
struct ActivationScales {
  static constexpr bool kScalesSums = false;

  EXPERTD_DEVICE static float Scale(const uint4& entry, int member) {
    return portable::Widen<Wave>(ScalePair(entry, member) & 0xffff, kDType);
  }
  EXPERTD_DEVICE static uint32_t ScalePair(const uint4& entry, int member) {
    return FloatPairs<kDType>::Both(member < 2 ? entry.x : entry.y, member % 2);
  }
  EXPERTD_DEVICE static Fragments Scaled(const Fragments& a, const uint4& entry) {
    return Fragments::Of([&](int member, int p) {
      return FloatPairs<kDType>::Times(a.pairs[member][p], ScalePair(entry, member));
    });
  }
};

template <ExpertdDType kDType, ExpertdWeightFormat kFormat>
struct Decoder;

template <ExpertdDType kDType>
struct Decoder<kDType, EXPERTD_WEIGHTS_PLAIN> {
  static constexpr bool kScalesSums = false;

  EXPERTD_DEVICE static uint4 Entry(const ImageMatrix&, const char*, int) { return {}; }
  EXPERTD_DEVICE static float Scale(const uint4&, int) { return 1; }
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<4>& packed, const uint4&) {
    return Fragments::Of([&](int member, int p) { return packed.units[member][p]; });
  }
};

template <ExpertdDType kDType>
struct Decoder<kDType, EXPERTD_WEIGHTS_FP8> {
  static constexpr bool kScalesSums = true;

  EXPERTD_DEVICE static uint4 Entry(const ImageMatrix& matrix, const char* record, int quad) {
    return reinterpret_cast<const uint4*>(record)[matrix.record_bytes > 16 ? quad : 0];
  }
  EXPERTD_DEVICE static float Scale(const uint4& entry, int member) {
    return __uint_as_float(member < 2    ? (member == 0 ? entry.x : entry.y)
                           : member == 2 ? entry.z
                                         : entry.w);
  }
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<2>& packed, const uint4&) {
    return Fragments::Of(
        [&](int member, int p) { return ByteValues<kDType>::E4m3(packed, member, p); });
  }
};

template <>
struct Decoder<EXPERTD_BF16, EXPERTD_WEIGHTS_MXFP8> : E8m0Scales {
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<2>& packed, const uint4& entry) {
    return Decoder<EXPERTD_BF16, EXPERTD_WEIGHTS_FP8>::Widen(packed, entry);
  }
  EXPERTD_DEVICE static Fragments WidenScaled(const PackedHalf<2>& packed, const uint4& entry) {
    const Fragments a = Widen(packed, entry);
    return Fragments::Of([&](int member, int p) {
      return FloatPairs<EXPERTD_BF16>::Times(a.pairs[member][p], ScalePair(entry.x, member));
    });
  }
};

template <ExpertdDType kDType>
struct Decoder<kDType, EXPERTD_WEIGHTS_INT8> : ActivationScales<kDType> {
  EXPERTD_DEVICE static uint4 Entry(const ImageMatrix&, const char* record, int quad) {
    const uint2 scales = reinterpret_cast<const uint2*>(record)[quad];
    return {scales.x, scales.y};
  }
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<2>& packed, const uint4&) {
    return Fragments::Of(
        [&](int member, int p) { return ByteValues<kDType>::Int8(packed, member, p); });
  }
  EXPERTD_DEVICE static Fragments WidenScaled(const PackedHalf<2>& packed, const uint4& entry) {
    return Decoder::Scaled(Widen(packed, entry), entry);
  }
};

// A scale shares one multiplication with the correction of TinyE2m1's bias, which raises its
// exponent by 126. A row whose top scale leaves no room for that is raised by less, and a GEMM
// makes up the rest in its sums. So WidenScaled needs Raises in entry.y.
template <>
struct Decoder<EXPERTD_BF16, EXPERTD_WEIGHTS_MXFP4> : E8m0Scales {
  // A byte for each member, from its row's top scale.
  EXPERTD_DEVICE static uint32_t Raises(uint32_t tops) {
    return 0x7e7e7e7e - __vsubus4(tops, 0x80808080);
  }
  // What the sums of rows so raised count in, as scales.
  EXPERTD_DEVICE static uint32_t UnitsOfRaises(uint32_t raises) { return kRaisedOnes - raises; }

  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<1>& packed, const uint4&) {
    return WidenScaled(packed, {kRaisedOnes});
  }
  EXPERTD_DEVICE static Fragments WidenScaled(const PackedHalf<1>& packed, const uint4& entry) {
    return Fragments::Of([&](int member, int p) {
      return FloatPairs<EXPERTD_BF16>::Times(TinyE2m1<EXPERTD_BF16>(packed, member, p),
                                             ScalePair(entry.x + entry.y, member));
    });
  }

 private:
  static constexpr uint32_t kRaisedOnes = 0x01010101u * (127 + 126);
};

// A scale that would make a weight too large for f16 has been refused.
template <>
struct Decoder<EXPERTD_F16, EXPERTD_WEIGHTS_MXFP4> : E8m0Scales {
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<1>& packed, const uint4&) {
    return Fragments::Of([&](int member, int p) {
      return Pairs::Times(TinyE2m1<EXPERTD_F16>(packed, member, p), 0x74007400);
    });
  }
  EXPERTD_DEVICE static Fragments WidenScaled(const PackedHalf<1>& packed, const uint4& entry) {
    const Fragments a = Widen(packed, entry);
    return Fragments::Of([&](int member, int p) {
      return Pairs::Times(a.pairs[member][p],
                          Pairs::AsBits(__float2half2_rn(Scale(entry, member))));
    });
  }

 private:
  using Pairs = FloatPairs<EXPERTD_F16>;
};

template <ExpertdDType kDType>
struct Decoder<kDType, EXPERTD_WEIGHTS_NVFP4> {
  static constexpr bool kScalesSums = true;

  // A word of scales for each of the half's two groups, and then the two global scales.
  EXPERTD_DEVICE static uint4 Entry(const ImageMatrix&, const char* record, int quad) {
    const uint2 scales = reinterpret_cast<const uint2*>(record)[quad];
    const uint2 globals = *reinterpret_cast<const uint2*>(record + kNvfp4GlobalsAt);
    return {scales.x, scales.y, globals.x, globals.y};
  }
  EXPERTD_DEVICE static float Scale(const uint4& entry, int member) {
    return __uint_as_float(member % 2 == 0 ? entry.z : entry.w);
  }
  // A value times its group's scale has six significant bits, so this is exact.
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<1>& packed, const uint4& entry) {
    return Fragments::Of([&](int member, int p) {
      return FloatPairs<kDType>::Times(TinyE2m1<kDType>(packed, member, p),
                                       GroupScale(p < 2 ? entry.x : entry.y, member));
    });
  }

 private:
  // In both halves of a word, and so large that TinyE2m1's values come out kNvfp4Shrink too small:
  // 2^118 times the scale in bf16, and 2^6 times in f16.
  EXPERTD_DEVICE static uint32_t GroupScale(uint32_t scales, int member) {
    static_assert(kE5m3Bias == 21 && kNvfp4Shrink == 256);
    constexpr bool kBf16 = kDType == EXPERTD_BF16;
    return FloatPairs<kDType>::Both(BytesAsHalves(scales, member, kBf16 ? 7 : 0) << (kBf16 ? 4 : 7),
                                    member % 2);
  }
};

template <ExpertdDType kDType>
struct Decoder<kDType, EXPERTD_WEIGHTS_INT4> : ActivationScales<kDType> {
  // Two words of scales, and one of zero points.
  EXPERTD_DEVICE static uint4 Entry(const ImageMatrix& matrix, const char* record, int quad) {
    const uint2 scales = reinterpret_cast<const uint2*>(record)[quad];
    return {scales.x, scales.y,
            matrix.zero_points ? reinterpret_cast<const uint32_t*>(record + 2 * kPanelRows)[quad]
                               : kDefaultZeros};
  }
  EXPERTD_DEVICE static Fragments Widen(const PackedHalf<1>& packed, const uint4& entry) {
    return Fragments::Of(
        [&](int member, int p) { return WidenPair(packed.units[0][member], p, entry.z, member); });
  }
  EXPERTD_DEVICE static Fragments WidenScaled(const PackedHalf<1>& packed, const uint4& entry) {
    return Decoder::Scaled(Widen(packed, entry), entry);
  }

 private:
  using Pairs = FloatPairs<kDType>;
  static constexpr uint32_t kDefaultZeros =
      0x01010101 * FormatTraitsOf(EXPERTD_WEIGHTS_INT4).default_zero;

  EXPERTD_DEVICE static uint32_t WidenPair(uint32_t word, int p, uint32_t zeros, int member) {
    uint32_t raised;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
        : "=r"(raised)
        : "r"(word >> 4 * NibbleOfPair(p)), "n"(Pairs::kIntegers));
    return Pairs::Minus(
        raised, Pairs::Both(BytesAsHalves(zeros, member, Pairs::kIntegers >> 8), member % 2));
  }
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_DECODERS_CUH_
