// No intrinsics: the compiler maps these vectors to whatever the architecture has.

#include "kernels/cpu/simd/base/baseline.h"

namespace expertd::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 2;

using F32 = float __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));
using U16 = uint16_t __attribute__((vector_size(8)));

inline F32 Fma(F32 a, F32 b, F32 c) { return a * b + c; }
inline U32 ZeroExtend(U16 v) { return __builtin_convertvector(v, U32); }

// This is in the innermost loop, where the compiler's own conversion may be a call.
inline F32 F16ToF32(U16 v) {
  const U32 bits = ZeroExtend(v);
  const I32 magnitude = I32(bits & 0x7fff);
  const I32 normal = (magnitude << 13) + ((127 - 15) << 23);
  const I32 subnormal = I32(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
  const I32 not_finite = (magnitude >= 0x7c00) & 0x7f800000;
  return F32(U32((magnitude < 0x400 ? subnormal : normal) | not_finite) | (bits & 0x8000) << 16);
}

inline U16 F32ToF16(F32 v) {
  return U16{FloatToF16(v[0]), FloatToF16(v[1]), FloatToF16(v[2]), FloatToF16(v[3])};
}

inline U32 LoadBytes(const char* from) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  return U32{bytes[0], bytes[1], bytes[2], bytes[3]};
}

constexpr float kNibbleGain = 1;

inline F32 Int4ToF32(U32 v, int step) {
  return __builtin_convertvector(I32(v >> 4 * step & 15) - 8, F32);
}

// Read as normal numbers, the codes of 0 and 0.5 are 0.5 and 0.75.
inline F32 Fp4ToF32(U32 v, int step) {
  v >>= 4 * step;
  const F32 normal = F32(((v & 7) << 22) + FloatBits(0.5f));
  const F32 subnormal = normal + normal - 1;
  return F32(U32(subnormal < normal ? subnormal : normal) | (v & 8) << 28);
}

inline unsigned LaneBits(I32 mask) {
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
}

inline I32 Compress(I32 v, unsigned bits) {
  I32 kept = v;
  for (int lane = 0; bits != 0; bits &= bits - 1) kept[lane++] = v[std::countr_zero(bits)];
  return kept;
}

}  // namespace
}  // namespace expertd::cpu

#include "kernels/cpu/simd/kernels.h"

namespace expertd::cpu {

constinit const Isa kPortable = MakeIsa("portable");

}  // namespace expertd::cpu
