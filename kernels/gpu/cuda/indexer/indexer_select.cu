#include "kernels/gpu/cuda/indexer/logits_wgmma.cuh"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/portable/indexer/indexer_select.h"

namespace expertd::cuda {

struct WgmmaIndexerSelect : portable::IndexerSelectWith<WgmmaScorer>, HopperOnly {
  static constexpr char kName[] = "cuda.indexer_select.wgmma";
};

const ExpertdKernel* const* IndexerSelectKernels() {
  return KernelList<WgmmaIndexerSelect, portable::IndexerSelectKernel>();
}

}  // namespace expertd::cuda
