// The ops that score keys: each portable kernel, and ahead of it the same with the tensor cores'
// scorers. Hopper's takes FP8 keys. Every GPU has one for those, and one for 16-bit and MXFP4 keys.

#include "kernels/gpu/cuda/indexer/logits_wgmma.cuh"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/ptx/mma.cuh"
#include "kernels/gpu/portable/indexer/logits_fp8_mma.h"
#include "kernels/gpu/portable/indexer/logits_mma.h"
#include "kernels/gpu/portable/kernels.h"

namespace expertd::cuda {
namespace {

template <template <typename> class With, typename Plain>
struct WgmmaScoring : With<WgmmaScorer>, HopperOnly {
  static constexpr auto kLetters = portable::VariantName(Plain::kName, "cuda", "wgmma");
  static constexpr const char* kName = kLetters.data();
};

struct MmaSync {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
  EXPERTD_DEVICE static uint32_t E4m3fnsToF16s(uint16_t pair) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return halves;
  }
#endif

  template <ExpertdDType kDType>
  EXPERTD_DEVICE static void Add(const Wave& /*wave*/, float (&sum)[4], portable::Words<4> a,
                                 portable::Words<2> b) {
    Mma<kDType>(sum, {a.values[0], a.values[1], a.values[2], a.values[3]}, b.values[0],
                b.values[1]);
  }
};

template <template <typename> class With, typename Plain>
struct MmaScoring : With<portable::MmaScorer<MmaSync>> {
  static constexpr auto kLetters = portable::VariantName(Plain::kName, "cuda", "half_mma");
  static constexpr const char* kName = kLetters.data();
};

template <template <typename> class With, typename Plain>
struct Fp8MmaScoring : With<portable::Fp8MmaScorer<MmaSync>> {
  static constexpr auto kLetters = portable::VariantName(Plain::kName, "cuda", "fp8_mma");
  static constexpr const char* kName = kLetters.data();
};

struct ScoringLists {
  template <template <typename> class With, typename Plain>
  static const ExpertdKernel* const* ScoringList() {
    if constexpr (std::is_same_v<Plain, portable::Fp8MqaLogitsKernel>) {
      // Dense keys are always FP8.
      return KernelList<WgmmaScoring<With, Plain>, Fp8MmaScoring<With, Plain>, Plain>();
    } else {
      return KernelList<WgmmaScoring<With, Plain>, Fp8MmaScoring<With, Plain>,
                        MmaScoring<With, Plain>, Plain>();
    }
  }
};

}  // namespace

const ExpertdKernel* const* ScoringKernels(ExpertdOp op) {
  return portable::ScoringKernels<ScoringLists>(op);
}

}  // namespace expertd::cuda
