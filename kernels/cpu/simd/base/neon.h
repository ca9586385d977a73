// The primitives of baseline.h in NEON. <arm_neon.h> must come before any target is set.

#ifndef EXPERTD_KERNELS_CPU_SIMD_BASE_NEON_H_
#define EXPERTD_KERNELS_CPU_SIMD_BASE_NEON_H_

#include "kernels/cpu/simd/base/baseline.h"

namespace expertd::cpu {
namespace {

inline constexpr int kLanes = 4;
inline constexpr int kPanelVectors = 4;

using F32 = float __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));
using U16 = uint16_t __attribute__((vector_size(8)));

inline F32 Fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
inline U32 ZeroExtend(U16 v) { return vmovl_u16(v); }
inline F32 F16ToF32(U16 v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
inline U16 F32ToF16(F32 v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
inline unsigned LaneBits(I32 mask) { return vaddvq_s32(mask & I32{1, 2, 4, 8}); }

inline U32 LoadBytes(const char* from) {
  uint32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

// Each byte's entry, or 0 for a byte of 16 or more.
inline U32 LookUpBytes(const void* table, U32 indices) {
  return U32(vqtbl1q_u8(vld1q_u8(static_cast<const uint8_t*>(table)), uint8x16_t(indices)));
}

inline constexpr float kNibbleGain = 0x1p25f;

// Twice the value is looked up as a signed byte, straight into the top of the lane.
inline F32 NibblesToF32(U32 v, int step, const int8_t (&doubled)[16]) {
  const U32 indices = (v >> 4 * step & 15) << 24 | 0xffffff;
  return __builtin_convertvector(I32(LookUpBytes(doubled, indices)), F32);
}
inline F32 Fp4ToF32(U32 v, int step) { return NibblesToF32(v, step, kDoubledFp4); }
inline F32 Int4ToF32(U32 v, int step) { return NibblesToF32(v, step, kDoubledInt4); }

inline I32 Compress(I32 v, unsigned bits) {
  static constexpr LaneLists<kLanes> kLists;
  const U32 lanes = LoadBytes(reinterpret_cast<const char*>(&kLists.of[bits]));
  return I32(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(lanes * 0x04040404 + 0x03020100)));
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_BASE_NEON_H_
