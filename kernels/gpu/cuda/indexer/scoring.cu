// The ops that score keys: each portable kernel, and ahead of it the same with Hopper's scorer.

#include "kernels/gpu/cuda/indexer/logits_wgmma.cuh"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/portable/kernels.h"

namespace expertd::cuda {
namespace {

template <template <typename> class With, typename Plain>
struct WgmmaScoring : With<WgmmaScorer>, HopperOnly {
  static constexpr auto kLetters = portable::VariantName(Plain::kName, "cuda", "wgmma");
  static constexpr const char* kName = kLetters.data();
};

struct ScoringLists {
  template <template <typename> class With, typename Plain>
  static const ExpertdKernel* const* ScoringList() {
    return KernelList<WgmmaScoring<With, Plain>, Plain>();
  }
};

}  // namespace

const ExpertdKernel* const* ScoringKernels(ExpertdOp op) {
  return portable::ScoringKernels<ScoringLists>(op);
}

}  // namespace expertd::cuda
