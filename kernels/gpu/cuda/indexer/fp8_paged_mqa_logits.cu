#include "kernels/gpu/cuda/indexer/logits_wgmma.cuh"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/portable/indexer/fp8_paged_mqa_logits.h"

namespace expertd::cuda {

struct WgmmaFp8PagedMqaLogits : portable::Fp8PagedMqaLogitsWith<WgmmaScorer>, HopperOnly {
  static constexpr char kName[] = "cuda.fp8_paged_mqa_logits.wgmma";
};

const ExpertdKernel* const* Fp8PagedMqaLogitsKernels() {
  return KernelList<WgmmaFp8PagedMqaLogits, portable::Fp8PagedMqaLogitsKernel>();
}

}  // namespace expertd::cuda
