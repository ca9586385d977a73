// AVX-512 with bf16 dot products, for experts with bf16 activations and the indexer's scores.

#include <immintrin.h>

#include "kernels/cpu/simd/base/baseline.h"

EXPERTD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")

#include "kernels/cpu/simd/base/bf16_pairs.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/moe/compact_panels.h"

EXPERTD_END_TARGET()

namespace expertd::cpu {
namespace {

constexpr PanelKernel kCompactKernel = {.operand = DottedBf16::kOperand,
                                        .layout = DottedBf16::kLayout,
                                        .multiply = MultiplyCompactPanels,
                                        .header_bytes = CompactHeaderBytes,
                                        .compact = Compact};

}  // namespace

const Isa kAvx512Bf16 = [] {
  Isa isa = kAvx512;
  isa.name = "avx512_bf16";
  isa.bf16 = &kPanelKernels<kCompactKernel, Bf16PairDecoder>;
  isa.f16 = isa.f32 = nullptr;
  isa.find_gemv = nullptr;
  isa.decode = Decode<DottedBf16>;
  isa.score = ScoreTile<DottedBf16>;
  return isa;
}();

}  // namespace expertd::cpu
