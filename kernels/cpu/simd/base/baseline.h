// Everything that vector code includes from outside this folder.
//
// An instruction set's file includes this, turns its instructions on, defines a few
// primitives, and includes kernels.h. The headers here have therefore been read as
// baseline code, and all that follows has internal linkage: the linker never meets
// a shared inline function that was compiled for a newer CPU. Flags such as -mavx2
// could not promise that.
//
// The primitives, in an unnamed namespace:
//   kLanes, kPanelVectors      floats in a vector, and vectors across a panel
//   F32, I32, U32, U16         vectors of kLanes elements
//   Fma(a, b, c)               a * b + c
//   ZeroExtend(U16), F16ToF32(U16), F32ToF16(F32)
//   LoadBytes(from)            kLanes of them, as a U32
//   Fp4ToF32(U32, step), Int4ToF32(U32, step)
//                              each lane's step-th nibble, times kNibbleGain; INT4's less 8
//   LaneBits(I32 mask)         bit i is set if lane i is
//   Compress(I32, bits)        those lanes first, in order, and then anything

#ifndef EXPERTD_KERNELS_CPU_SIMD_BASE_BASELINE_H_
#define EXPERTD_KERNELS_CPU_SIMD_BASE_BASELINE_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>
#include <utility>

#include "kernels/abi/base/fp8.h"
#include "kernels/abi/base/half.h"
#include "kernels/abi/base/support.h"
#include "kernels/cpu/runtime/isa.h"
#include "kernels/cpu/runtime/tensor.h"

#define EXPERTD_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define EXPERTD_BEGIN_TARGET(features) \
  EXPERTD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define EXPERTD_END_TARGET() EXPERTD_PRAGMA(clang attribute pop)
#else
#define EXPERTD_BEGIN_TARGET(features) \
  EXPERTD_PRAGMA(GCC push_options) EXPERTD_PRAGMA(GCC target(features))
#define EXPERTD_END_TARGET() EXPERTD_PRAGMA(GCC pop_options)
#endif

namespace expertd::cpu {

inline constexpr int kTermBits = 7;  // See moe/row_terms.h.

inline constexpr float kFp4Values[16] = {0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                         -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
inline constexpr int8_t kDoubledFp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
inline constexpr int8_t kDoubledInt4[16] = {-16, -14, -12, -10, -8, -6, -4, -2,
                                            0,   2,   4,   6,   8,  10, 12, 14};

// For each set of lanes, their numbers, a byte each.
template <int kLanes>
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

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_BASE_BASELINE_H_
