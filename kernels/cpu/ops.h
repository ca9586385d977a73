// Each op, run to its end on the calling thread and the device's pool.

#ifndef EXPERTD_KERNELS_CPU_OPS_H_
#define EXPERTD_KERNELS_CPU_OPS_H_

#include <array>
#include <cstdint>

#include "kernels/abi/ops/fp8_mqa_logits.h"
#include "kernels/abi/ops/fp8_paged_mqa_logits.h"
#include "kernels/abi/ops/fused_moe.h"
#include "kernels/abi/ops/gather_indexer_k_quant_cache.h"
#include "kernels/abi/ops/indexer_k_quant_and_cache.h"
#include "kernels/abi/ops/indexer_select.h"
#include "kernels/abi/ops/moe_align_block_size.h"
#include "kernels/abi/ops/moe_permute.h"
#include "kernels/abi/ops/moe_sum.h"
#include "kernels/abi/ops/moe_unpermute.h"
#include "kernels/abi/ops/per_token_group_quant.h"
#include "kernels/abi/ops/project.h"
#include "kernels/abi/ops/route.h"
#include "kernels/abi/ops/top_k_per_row.h"
#include "kernels/cpu/device.h"

namespace expertd::cpu {

// FusedMoe's arguments with their own copy of the segments.
struct FusedMoeCall {
  // `isa` is the one that the experts were packed for, or another that reads the same panels.
  FusedMoeCall(const ExpertdFusedMoeArgs& borrowed, const Isa& isa);

  const PanelKernel* kernel;
  ExpertdFusedMoeArgs args;  // Its `segments` is null.
  std::array<ExpertdMoeSegment, EXPERTD_MAX_SEGMENTS> segments;
};

uint64_t ScratchBytes(const Device& device, const ExpertdRouteArgs& args);
void Run(Device& device, const ExpertdRouteArgs& args, void* scratch);

uint64_t ScratchBytes(const Device& device, const ExpertdProjectArgs& args);
void Run(Device& device, const ExpertdProjectArgs& args, void* scratch);

uint64_t ScratchBytes(const Device& device, const FusedMoeCall& call);
void Run(Device& device, const FusedMoeCall& call, void* scratch);

uint64_t ScratchBytes(const Device& device, const ExpertdMoeAlignBlockSizeArgs& args);
void Run(Device& device, const ExpertdMoeAlignBlockSizeArgs& args, void* scratch);

uint64_t ScratchBytes(const Device& device, const ExpertdMoePermuteArgs& args);
void Run(Device& device, const ExpertdMoePermuteArgs& args, void* scratch);

inline uint64_t ScratchBytes(const Device&, const ExpertdMoeUnpermuteArgs&) { return 0; }
void Run(Device& device, const ExpertdMoeUnpermuteArgs& args, void* scratch);

inline uint64_t ScratchBytes(const Device&, const ExpertdMoeSumArgs&) { return 0; }
void Run(Device& device, const ExpertdMoeSumArgs& args, void* scratch);

inline uint64_t ScratchBytes(const Device&, const ExpertdPerTokenGroupQuantArgs&) { return 0; }
void Run(Device& device, const ExpertdPerTokenGroupQuantArgs& args, void* scratch);

inline uint64_t ScratchBytes(const Device&, const ExpertdIndexerKQuantAndCacheArgs&) { return 0; }
void Run(Device& device, const ExpertdIndexerKQuantAndCacheArgs& args, void* scratch);

uint64_t ScratchBytes(const Device& device, const ExpertdGatherIndexerKQuantCacheArgs& args);
void Run(Device& device, const ExpertdGatherIndexerKQuantCacheArgs& args, void* scratch);

inline uint64_t ScratchBytes(const Device&, const ExpertdFp8MqaLogitsArgs&) { return 0; }
void Run(Device& device, const ExpertdFp8MqaLogitsArgs& args, void* scratch);

inline uint64_t ScratchBytes(const Device&, const ExpertdFp8PagedMqaLogitsArgs&) { return 0; }
void Run(Device& device, const ExpertdFp8PagedMqaLogitsArgs& args, void* scratch);

uint64_t ScratchBytes(const Device& device, const ExpertdTopKPerRowArgs& args);
void Run(Device& device, const ExpertdTopKPerRowArgs& args, void* scratch);

uint64_t ScratchBytes(const Device& device, const ExpertdIndexerSelectArgs& args);
void Run(Device& device, const ExpertdIndexerSelectArgs& args, void* scratch);

// The module table's `kernels`.
const ExpertdKernel* const* Kernels(ExpertdOp op);

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_OPS_H_
