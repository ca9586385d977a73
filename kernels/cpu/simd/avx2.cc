#include <immintrin.h>

#include "kernels/cpu/simd/base/baseline.h"

EXPERTD_BEGIN_TARGET("avx2,fma,f16c")

namespace expertd::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;

using F32 = float __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));
using U16 = uint16_t __attribute__((vector_size(16)));

inline F32 Fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
inline U32 ZeroExtend(U16 v) { return U32(_mm256_cvtepu16_epi32(__m128i(v))); }
inline F32 F16ToF32(U16 v) { return _mm256_cvtph_ps(__m128i(v)); }
inline U16 F32ToF16(F32 v) { return U16(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
inline unsigned LaneBits(I32 mask) { return _mm256_movemask_ps(__m256(mask)); }

inline U32 LoadBytes(const char* from) { return U32(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }

// Four steps share one look-up of twice their values, as signed bytes. A step then only has to
// move its byte to the top of the lane.
constexpr float kNibbleGain = 0x1p25f;

inline F32 NibblesToF32(U32 v, int step, __m128i doubled) {
  const U32 bytes = U32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(doubled),
                                            __m256i(v >> step % 2 * 4 & 0x0f0f0f0f)));
  const int byte = step / 2;
  const U32 pick = (U32{0, 4, 8, 12, 0, 4, 8, 12} + byte) << 24 | 0x808080;
  const U32 top = byte == 0   ? bytes << 24
                  : byte == 3 ? bytes & 0xff000000
                              : U32(_mm256_shuffle_epi8(__m256i(bytes), __m256i(pick)));
  return __builtin_convertvector(I32(top), F32);
}
inline F32 Fp4ToF32(U32 v, int step) {
  return NibblesToF32(v, step,
                      _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
}
inline F32 Int4ToF32(U32 v, int step) {
  return NibblesToF32(v, step,
                      _mm_setr_epi8(-16, -14, -12, -10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 10, 12, 14));
}

// For each set of lanes, their numbers, a byte each.
struct LaneLists {
  uint64_t of[1 << kLanes] = {};

  constexpr LaneLists() {
    for (int bits = 0; bits < 1 << kLanes; ++bits) {
      for (int lane = kLanes - 1; lane >= 0; --lane) {
        if (bits >> lane & 1) of[bits] = of[bits] << 8 | lane;
      }
    }
  }
};

inline I32 Compress(I32 v, unsigned bits) {
  static constexpr LaneLists kLists;
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kLists.of[bits]));
  return I32(_mm256_permutevar8x32_epi32(__m256i(v), lanes));
}

}  // namespace
}  // namespace expertd::cpu

#include "kernels/cpu/simd/kernels.h"

EXPERTD_END_TARGET()

namespace expertd::cpu {

constinit const Isa kAvx2 = MakeIsa("avx2");

}  // namespace expertd::cpu
