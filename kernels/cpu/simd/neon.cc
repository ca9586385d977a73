// What every 64-bit Arm processor has.

#include <arm_neon.h>

#include "kernels/cpu/simd/base/neon.h"
#include "kernels/cpu/simd/kernels.h"

namespace expertd::cpu {

constinit const Isa kNeon = MakeIsa("neon");

}  // namespace expertd::cpu
