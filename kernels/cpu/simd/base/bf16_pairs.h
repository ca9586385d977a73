// Weights as pairs of bf16, which is how vdpbf16ps and AMX multiply them.

#ifndef EXPERTD_KERNELS_CPU_SIMD_BASE_BF16_PAIRS_H_
#define EXPERTD_KERNELS_CPU_SIMD_BASE_BF16_PAIRS_H_

#include "kernels/cpu/simd/base/avx512.h"

namespace expertd::cpu {
namespace {

// A panel format (see panels.h) that multiplies two inputs at once.
struct DottedBf16 {
  using Weight = uint16_t;
  static constexpr ExpertdDType kOperand = EXPERTD_BF16;
  static constexpr PanelLayout kLayout = PanelLayout::kInputPairs;
  static constexpr int kInputs = 2;

  static F32 Weights(const uint16_t* step, int vector) {
    return F32(_mm512_loadu_si512(step + 2 * vector * kLanes));
  }
  static F32 Operand(const void* row, int64_t input) {
    int32_t both;
    std::memcpy(&both, static_cast<const uint16_t*>(row) + input, sizeof both);
    return F32(_mm512_set1_epi32(both));
  }
  static F32 Accumulate(F32 weights, F32 operand, F32 sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(operand));
  }
};

// 32 values that are exact in bf16.
struct Bf16Table {
  constexpr explicit Bf16Table(float (*value)(int index)) {
    for (int i = 0; i < 32; ++i) bits[i] = std::bit_cast<uint32_t>(value(i)) >> 16;
  }

  __m512i Vector() const { return _mm512_load_si512(bits); }
  // Reads the lowest 5 bits of each half of a lane.
  F32 operator[](U32 indices) const {
    return F32(_mm512_permutexvar_epi16(__m512i(indices), Vector()));
  }

  alignas(64) uint16_t bits[32] = {};
};

// 128 values that are exact in bf16, for codes of a sign bit and seven more.
struct Bf16ByteTables {
  constexpr explicit Bf16ByteTables(float (*value)(int index)) {
    for (int i = 0; i < 128; ++i) {
      low[i] = std::bit_cast<uint32_t>(value(i)) >> 16;
      high[i] = std::bit_cast<uint32_t>(value(i)) >> 24;
    }
  }

  // Reads the lowest 7 bits of each byte of `indices`, and the highest of `signs`; bytes outside
  // `kept` give zero. Two vectors share the look-ups, which is why their columns are packed four by
  // four in turn.
  F32 LookUp(__m512i indices, U32 signs, __mmask64 kept, int vector) const {
    const auto bytes = [&](const uint8_t* table) {
      return _mm512_maskz_permutex2var_epi8(kept, _mm512_load_si512(table), indices,
                                            _mm512_load_si512(table + 64));
    };
    const __m512i lower = bytes(low), upper = __m512i(U32(bytes(high)) | (signs & 0x80808080));
    return F32(vector % 2 == 0 ? _mm512_unpacklo_epi8(lower, upper)
                               : _mm512_unpackhi_epi8(lower, upper));
  }

  alignas(64) uint8_t low[128] = {};
  alignas(64) uint8_t high[128] = {};
};

// A decoder (see codecs.h) whose weights are DottedBf16's.
struct Bf16PairDecoder : DottedBf16 {
  using Product = DottedBf16;
  static constexpr float kGain = 1;

  static F32 Fp8(const char* words, int vector, int /*step*/) {
    static constexpr Bf16ByteTables kValues([](int code) {
      const int exponent = code >> 3;
      const int mantissa = (code & 7) + (exponent == 0 ? 0 : 8);
      return (mantissa << std::max(exponent, 1)) * 0x1p-18f;
    });
    const __m512i codes = _mm512_loadu_si512(words + vector / 2 * sizeof(U32));
    return kValues.LookUp(codes, U32(codes), ~__mmask64{}, vector);
  }
  // The size of -128 has the lowest 7 bits of zero's, so zeros are masked instead of looked up.
  static F32 Int8(const char* words, int vector, int /*step*/) {
    static constexpr Bf16ByteTables kValues([](int size) { return size == 0 ? 128.0f : size; });
    const __m512i codes = _mm512_loadu_si512(words + vector / 2 * sizeof(U32));
    return kValues.LookUp(_mm512_abs_epi8(codes), U32(codes), _mm512_test_epi8_mask(codes, codes),
                          vector);
  }
  static F32 Fp4(U32 words, int step) {
    static constexpr Bf16Table kValues([](int i) { return kFp4Values[i % 16]; });
    return kValues[words >> 4 * step];
  }
  static F32 Int4(U32 words, int step) {
    static constexpr Bf16Table kValues([](int i) { return i % 16 - 8.0f; });
    return kValues[words >> 4 * step];
  }
  static F32 Int4(U32 words, int step, U32 zeros) {
    static constexpr Bf16Table kValues([](int i) { return i - 16.0f; });
    return kValues[(words >> 4 * step & 0x000f000f) + (0x00100010 - (zeros | zeros << 16))];
  }
};

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_BASE_BF16_PAIRS_H_
