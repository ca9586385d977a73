// The ops that score keys: each portable kernel, and ahead of it the same with the tensor cores'
// scorers. Hopper's takes FP8 keys, and that of every GPU takes 16-bit and MXFP4 ones.

#include "kernels/gpu/cuda/indexer/logits_wgmma.cuh"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/ptx/mma.cuh"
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

struct ScoringLists {
  template <template <typename> class With, typename Plain>
  static const ExpertdKernel* const* ScoringList() {
    if constexpr (std::is_same_v<Plain, portable::Fp8MqaLogitsKernel>) {
      return KernelList<WgmmaScoring<With, Plain>, Plain>();  // Dense keys are always FP8.
    } else {
      return KernelList<WgmmaScoring<With, Plain>, MmaScoring<With, Plain>, Plain>();
    }
  }
};

}  // namespace

const ExpertdKernel* const* ScoringKernels(ExpertdOp op) {
  return portable::ScoringKernels<ScoringLists>(op);
}

}  // namespace expertd::cuda
