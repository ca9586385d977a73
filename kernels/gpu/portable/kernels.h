// The kernels that every GPU module takes from this folder. `Module` turns kernels into a list for
// its table, best first and ending in null:
//
//   template <typename... Kernels>
//   static const ExpertdKernel* const* List();
//   // With<Scorer> for each scorer of the module's own (see indexer/logits.h), and then Plain.
//   template <template <typename> class With, typename Plain>
//   static const ExpertdKernel* const* ScoringList();

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_KERNELS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_KERNELS_H_

#include <array>
#include <string_view>

#include "kernels/abi/module.h"
#include "kernels/gpu/portable/indexer/fp8_mqa_logits.h"
#include "kernels/gpu/portable/indexer/fp8_paged_mqa_logits.h"
#include "kernels/gpu/portable/indexer/gather_indexer_k_quant_cache.h"
#include "kernels/gpu/portable/indexer/indexer_k_quant_and_cache.h"
#include "kernels/gpu/portable/indexer/indexer_select.h"
#include "kernels/gpu/portable/indexer/per_token_group_quant.h"
#include "kernels/gpu/portable/indexer/top_k_per_row.h"
#include "kernels/gpu/portable/moe/moe_align_block_size.h"
#include "kernels/gpu/portable/moe/moe_permute.h"
#include "kernels/gpu/portable/moe/moe_sum.h"
#include "kernels/gpu/portable/moe/moe_unpermute.h"
#include "kernels/gpu/portable/routing/route_general.h"
#include "kernels/gpu/portable/routing/route_serial.h"
#include "kernels/gpu/portable/routing/route_threshold.h"

namespace expertd::portable {

// Of an op that has the same kernels in every module, or else null.
template <typename Module>
const ExpertdKernel* const* PlainKernels(ExpertdOp op) {
  switch (op) {
    case EXPERTD_OP_ROUTE:
      return Module::template List<RouteSerialKernel, RouteThreshold16Kernel,
                                   RouteThreshold32Kernel, RouteGeneralKernel>();
    case EXPERTD_OP_MOE_ALIGN_BLOCK_SIZE:
      return Module::template List<MoeAlignBlockSizeKernel>();
    case EXPERTD_OP_MOE_PERMUTE:
      return Module::template List<MoePermuteKernel>();
    case EXPERTD_OP_MOE_UNPERMUTE:
      return Module::template List<MoeUnpermuteKernel>();
    case EXPERTD_OP_MOE_SUM:
      return Module::template List<MoeSumKernel>();
    case EXPERTD_OP_PER_TOKEN_GROUP_QUANT:
      return Module::template List<PerTokenGroupQuantKernel>();
    case EXPERTD_OP_INDEXER_K_QUANT_AND_CACHE:
      return Module::template List<IndexerKQuantAndCacheKernel>();
    case EXPERTD_OP_GATHER_INDEXER_K_QUANT_CACHE:
      return Module::template List<GatherIndexerKQuantCacheKernel>();
    case EXPERTD_OP_TOP_K_PER_ROW:
      return Module::template List<TopKPerRowKernel>();
    default:
      return nullptr;
  }
}

// Of an op that scores keys, or else null.
template <typename Module>
const ExpertdKernel* const* ScoringKernels(ExpertdOp op) {
  switch (op) {
    case EXPERTD_OP_FP8_MQA_LOGITS:
      return Module::template ScoringList<Fp8MqaLogitsWith, Fp8MqaLogitsKernel>();
    case EXPERTD_OP_FP8_PAGED_MQA_LOGITS:
      return Module::template ScoringList<Fp8PagedMqaLogitsWith, Fp8PagedMqaLogitsKernel>();
    case EXPERTD_OP_INDEXER_SELECT:
      return Module::template ScoringList<IndexerSelectWith, IndexerSelectKernel>();
    default:
      return nullptr;
  }
}

// The name of a module's own variant of a portable kernel: "portable.x" gives "cuda.x.wgmma".
constexpr std::array<char, 64> VariantName(std::string_view plain, std::string_view module,
                                           std::string_view variant) {
  const std::string_view parts[] = {module, plain.substr(plain.find('.')), ".", variant};
  std::array<char, 64> name = {};
  size_t length = 0;
  for (const std::string_view part : parts) {
    for (const char letter : part) name[length++] = letter;
  }
  return name;
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_KERNELS_H_
