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

// One byte of the bf16 of each positive FP8 value, divided by 256.
struct Fp8ByteTable {
  constexpr explicit Fp8ByteTable(int shift) {
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> 3;
      const int mantissa = (code & 7) + (exponent == 0 ? 0 : 8);
      const float value = (mantissa << std::max(exponent, 1)) * 0x1p-18f;
      bytes[code] = std::bit_cast<uint32_t>(value) >> (16 + shift);
    }
  }

  // Reads the lowest 7 bits of each byte.
  U32 operator[](U32 codes) const {
    return U32(_mm512_permutex2var_epi8(_mm512_load_si512(bytes), __m512i(codes),
                                        _mm512_load_si512(bytes + 64)));
  }

  alignas(64) uint8_t bytes[128] = {};
};

// A decoder (see codecs.h) whose weights are DottedBf16's.
struct Bf16PairDecoder : DottedBf16 {
  using Product = DottedBf16;
  static constexpr float kGain = 1;

  // Two vectors share the look-ups, which is why their columns are packed four by four in turn.
  static F32 Fp8(const char* words, int vector, int /*step*/) {
    static constexpr Fp8ByteTable kLow(0);
    static constexpr Fp8ByteTable kHigh(8);
    const U32 codes = U32(_mm512_loadu_si512(words + vector / 2 * sizeof(U32)));
    const __m512i low = __m512i(kLow[codes]);
    const __m512i high = __m512i(kHigh[codes] | (codes & 0x80808080));
    return F32(vector % 2 == 0 ? _mm512_unpacklo_epi8(low, high) : _mm512_unpackhi_epi8(low, high));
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
