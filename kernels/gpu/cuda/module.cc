// The CUDA module's table.

#include "kernels/abi/module.h"
#include "expertd_abi_hash.h"

#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/runtime/runtime.h"

namespace expertd::cuda {
namespace {

const ExpertdKernel* const* Kernels(ExpertdOp op) {
  static const ExpertdKernel* const kNone[] = {nullptr};
  switch (op) {
    case EXPERTD_OP_ROUTE:
      return RouteKernels();
    case EXPERTD_OP_PROJECT:
      return ProjectKernels();
#ifdef EXPERTD_HAS_SM90A
    case EXPERTD_OP_ROUTER:
      return RouterKernels();
#endif
    case EXPERTD_OP_FUSED_MOE:
      return FusedMoeKernels();
    case EXPERTD_OP_MOE_ALIGN_BLOCK_SIZE:
      return MoeAlignBlockSizeKernels();
    case EXPERTD_OP_MOE_PERMUTE:
      return MoePermuteKernels();
    case EXPERTD_OP_MOE_UNPERMUTE:
      return MoeUnpermuteKernels();
    case EXPERTD_OP_MOE_SUM:
      return MoeSumKernels();
    case EXPERTD_OP_PER_TOKEN_GROUP_QUANT:
      return PerTokenGroupQuantKernels();
    case EXPERTD_OP_INDEXER_K_QUANT_AND_CACHE:
      return IndexerKQuantAndCacheKernels();
    case EXPERTD_OP_GATHER_INDEXER_K_QUANT_CACHE:
      return GatherIndexerKQuantCacheKernels();
    case EXPERTD_OP_FP8_MQA_LOGITS:
      return Fp8MqaLogitsKernels();
    case EXPERTD_OP_FP8_PAGED_MQA_LOGITS:
      return Fp8PagedMqaLogitsKernels();
    case EXPERTD_OP_INDEXER_SELECT:
      return IndexerSelectKernels();
    case EXPERTD_OP_TOP_K_PER_ROW:
      return TopKPerRowKernels();
    default:
      return kNone;
  }
}

ExpertdModule MakeModule() {
  ExpertdModule module{
      .abi_hash = EXPERTD_ABI_HASH,
      .name = "cuda",
      .kernels = Kernels,
  };
  AddDeviceFunctions(module);
  AddMemoryFunctions(module);
  AddStreamFunctions(module);
  AddReplayFunctions(module);
  AddExpertsFunctions(module);
  return module;
}

}  // namespace
}  // namespace expertd::cuda

const ExpertdModule* ExpertdGetModule() {
  static const ExpertdModule module = expertd::cuda::MakeModule();
  return &module;
}
