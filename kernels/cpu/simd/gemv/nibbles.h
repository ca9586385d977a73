// GEMV on images of 4-bit weights, by the dot products of bytes of moe/integer_panels.h.
//
// A lane is a place. Half a step of a vector of places is decoded into eight registers of bytes,
// and each row in turn is multiplied with those.

#ifndef EXPERTD_KERNELS_CPU_SIMD_GEMV_NIBBLES_H_
#define EXPERTD_KERNELS_CPU_SIMD_GEMV_NIBBLES_H_

#include "kernels/cpu/simd/gemv/steps.h"
#include "kernels/cpu/simd/moe/integer_panels.h"

namespace expertd::cpu {
namespace {

// The words of a quad's four lanes are decoded to their low nibbles and then their high ones, as
// bytes. This is the column of the i-th byte.
constexpr int ColumnOfDecoded(int i) {
  return 8 * (i / 16 * 2 + i % 2) + i / 4 % 4 * 2 + i / 2 % 2;
}

// words[t] becomes the t-th units of consecutive quads, which have four each.
[[gnu::always_inline]] inline void LoadWords(const char* quads, U32 (&words)[4]) {
  F32 v[4];
#pragma GCC unroll 4
  for (int t = 0; t < 4; ++t) {
    v[t] = kLanes == 16 ? LoadBits<F32>(quads + t * sizeof(F32))
                        : F32(GatherUnits([&](int quad) { return quads + 16 * (4 * quad + t); }));
  }
  if constexpr (kLanes == 16) {  // Eight shuffles, where gathering takes twelve.
    SwapRuns<kLanes / 2>(v[0], v[2], Lanes());
    SwapRuns<kLanes / 2>(v[1], v[3], Lanes());
    SwapRuns<kLanes / 4>(v[0], v[1], Lanes());
    SwapRuns<kLanes / 4>(v[2], v[3], Lanes());
  }
#pragma GCC unroll 4
  for (int t = 0; t < 4; ++t) words[t] = U32(v[t]);
}

// `Header` is a codec of codecs.h, which reads the scales. Half a step has kGroups of them.
template <typename Dots, typename Header, typename Codes, int kGroups = 1>
struct NibbleGemv {
  using Terms = ChunkTerms<kHalfColumns, kGroups>;
  static constexpr bool kHasZeros = Header::kBlock.zero_bytes > 0;

  static void Prepare(float* row, int64_t depth) {
    ReorderInputs<ColumnOfDecoded>(row, depth);
    SplitIntoTerms<kHalfColumns, kGroups>(row, depth, kHasZeros ? 1 : Codes::kZero, Codes::kUnit);
  }

  // NVFP4's record has both groups' scales in each quad's entry. This makes them [group][place].
  template <int... kLane>
  static void SeparateScales(const char* record, char (&to)[kGroups][kPanelRows],
                             std::integer_sequence<int, kLane...> /*lanes*/) {
    for (int i = 0; i < kPanelRows; i += sizeof(U32)) {
      const U32 a = LoadBits<U32>(record + 2 * i), b = LoadBits<U32>(record + 2 * i + sizeof a);
      const U32 groups[] = {__builtin_shufflevector(a, b, 2 * kLane...),
                            __builtin_shufflevector(a, b, 2 * kLane + 1 ...)};
      for (int g = 0; g < kGroups; ++g) std::memcpy(to[g] + i, &groups[g], sizeof a);
    }
  }

  [[gnu::always_inline]] static I32 Dot(const U32 (&bytes)[8], const int8_t* term, int group) {
    I32 sum = {};
#pragma GCC unroll 8
    for (int n = 0; n < 8 / kGroups; ++n) {
      const int i = group * 8 / kGroups + n;
      sum = Dots::Add(sum, bytes[i], SplatInt(LoadBits<int32_t>(term + 4 * i)));
    }
    return sum;
  }

  static void Multiply(const GemvProduct& product, Range steps, ImageSums* sums) {
    const int count = product.rows.size();
    const float* const* const rows = product.rows.data();
    const ExpertdDType dtype = product.dtype;
    std::memset(sums, 0, count * sizeof *sums);
    for (int64_t half = 2 * steps.begin; half < 2 * steps.end; ++half) {
      const HalfStep at(product, half);
      alignas(U32) char separated[kGroups][kPanelRows];
      if constexpr (kGroups > 1) SeparateScales(at.record, separated, Lanes());
      for (int v = 0; v < kPlaceVectors; ++v) {
        const int offset = UnitOffset(StepLayout::kNibbles, 0, 0, v * kLanes);
        PrefetchBytes<4 * sizeof(U32)>(at.ahead + offset);
        U32 words[4], bytes[8];
        LoadWords(at.weights + offset, words);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) bytes[i] = Codes::Bytes(words[i % 4], i / 4);
        F32 scales[kGroups];
        for (int g = 0; g < kGroups; ++g)
          scales[g] = Header::Scales(kGroups > 1 ? separated[g] : at.record, v, dtype);
        const F32 zeros =
            kHasZeros ? IntToF32(LoadBytes(at.record + 2 * kPanelRows + v * kLanes)) : F32{};
        for (int r = 0; r < count; ++r) {
          const Terms& terms = reinterpret_cast<const Terms*>(rows[r])[half];
          F32 sum = Load(sums[r], EXPERTD_F32, v * kLanes);
#pragma GCC unroll 2
          for (int g = 0; g < kGroups; ++g) {
            AddScaled<kHasZeros>(Dots::Join(Dot(bytes, terms.high, g), Dot(bytes, terms.low, g)),
                                 terms.coarse, g, zeros, scales[g], sum);
          }
          if (terms.has_extra()) [[unlikely]] {
#pragma GCC unroll 2
            for (int g = 0; g < kGroups; ++g) {
              AddScaled<kHasZeros>(Dots::Join(I32{}, Dot(bytes, terms.extra, g)), terms.fine, g,
                                   zeros, scales[g], sum);
            }
          }
          Store(sum, sums[r], EXPERTD_F32, v * kLanes);
        }
      }
    }
  }

  static constexpr GemvKernel kKernel = {Prepare, Multiply};
};

// Null unless the weights have 4 bits.
template <typename Dots>
const GemvKernel* FindNibbleGemv(const ExpertdExpertsSpec& spec) {
  if (spec.format == EXPERTD_WEIGHTS_MXFP4)
    return &NibbleGemv<Dots, Mxfp4Codec<NoDecoder>, Fp4Codes<Dots>>::kKernel;
  if (spec.format == EXPERTD_WEIGHTS_NVFP4)
    return &NibbleGemv<Dots, Nvfp4Codec<NoDecoder>, Fp4Codes<Dots>, 2>::kKernel;
  if (spec.format != EXPERTD_WEIGHTS_INT4) return nullptr;
  return spec.zero_points ? &NibbleGemv<Dots, Int4Codec<NoDecoder, 2, true>, Int4Codes>::kKernel
                          : &NibbleGemv<Dots, Int4Codec<NoDecoder, 2, false>, Int4Codes>::kKernel;
}

// An instruction set that adds only its dot products to the next one.
template <typename Dots>
constexpr Isa MakeDotIsa(const char* name) {
  constexpr const PanelKernels* kKernels = &kDotKernels<Dots>;
  return {.name = name,
          .only_experts = true,
          .panel_columns = kPanelColumns,
          .bf16 = kKernels,
          .f16 = kKernels,
          .find_gemv = FindNibbleGemv<Dots>};
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_GEMV_NIBBLES_H_
