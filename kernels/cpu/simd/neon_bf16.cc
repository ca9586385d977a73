// NEON with bf16 dot products, for bf16 experts.

#include <arm_neon.h>

#include "kernels/cpu/simd/base/baseline.h"

EXPERTD_BEGIN_TARGET("arch=armv8.2-a+bf16")

#include "kernels/cpu/simd/base/neon.h"
#include "kernels/cpu/simd/moe/panels.h"

namespace expertd::cpu {
namespace {

// A panel format (see panels.h) that multiplies two inputs at once.
struct PairedBf16 {
  using Weight = uint16_t;
  static constexpr ExpertdDType kOperand = EXPERTD_BF16;
  static constexpr PanelLayout kLayout = PanelLayout::kInputPairs;
  static constexpr int kInputs = 2;

  static F32 Weights(const uint16_t* step, int vector) {
    return LoadBits<F32>(step + 2 * vector * kLanes);
  }
  static F32 Operand(const void* row, int64_t input) {
    return F32(SplatInt(LoadBits<int32_t>(static_cast<const uint16_t*>(row) + input)));
  }
  static F32 Accumulate(F32 weights, F32 operand, F32 sum) {
    return vbfdotq_f32(sum, vreinterpretq_bf16_f32(weights), vreinterpretq_bf16_f32(operand));
  }
};

constexpr PanelKernels kKernels = {.plain = kPlainKernel<PairedBf16>};

}  // namespace
}  // namespace expertd::cpu

EXPERTD_END_TARGET()

namespace expertd::cpu {

constinit const Isa kNeonBf16 = {
    .name = "neon_bf16", .only_experts = true, .panel_columns = kPanelColumns, .bf16 = &kKernels};

}  // namespace expertd::cpu
