#include "kernels/gpu/cuda/indexer/logits_wgmma.cuh"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/portable/indexer/fp8_mqa_logits.h"

namespace expertd::cuda {

struct WgmmaFp8MqaLogits : portable::Fp8MqaLogitsWith<WgmmaScorer>, HopperOnly {
  static constexpr char kName[] = "cuda.fp8_mqa_logits.wgmma";
};

const ExpertdKernel* const* Fp8MqaLogitsKernels() {
  return KernelList<WgmmaFp8MqaLogits, portable::Fp8MqaLogitsKernel>();
}

}  // namespace expertd::cuda
