#include <immintrin.h>

#include "kernels/cpu/simd/base/baseline.h"

EXPERTD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

#include "kernels/cpu/simd/base/avx512.h"
#include "kernels/cpu/simd/kernels.h"

EXPERTD_END_TARGET()

namespace expertd::cpu {

constinit const Isa kAvx512 = MakeIsaWithDots<PairedDots>("avx512");

}  // namespace expertd::cpu
