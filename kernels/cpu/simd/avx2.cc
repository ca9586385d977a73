#include <immintrin.h>

#include "kernels/cpu/simd/base/baseline.h"

EXPERTD_BEGIN_TARGET("avx2,fma,f16c")

#include "kernels/cpu/simd/base/avx2.h"
#include "kernels/cpu/simd/kernels.h"

EXPERTD_END_TARGET()

namespace expertd::cpu {

constinit const Isa kAvx2 = MakeIsaWithDots<PairedDots>("avx2");

}  // namespace expertd::cpu
