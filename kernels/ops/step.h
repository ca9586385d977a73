// One op with its arguments, as a value that can be queued and copied.

#ifndef EXPERTD_KERNELS_OPS_STEP_H_
#define EXPERTD_KERNELS_OPS_STEP_H_

#include <cstdint>
#include <variant>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "kernels/abi/module.h"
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
#include "kernels/ops/experts.h"

namespace expertd::ops {

// FusedMoe on one segment. `args` always points at this object's own `segment`.
class FusedMoeCall {
 public:
  // Sets the experts and segments of `options`.
  FusedMoeCall(const StoredExperts& experts, const ExpertdFusedMoeArgs& options,
               const ExpertdMoeSegment& tokens);
  FusedMoeCall(const FusedMoeCall& other);
  FusedMoeCall& operator=(const FusedMoeCall& other);

  ExpertdExpertsSpec spec;
  ExpertdFusedMoeArgs args;
  ExpertdMoeSegment segment;

 private:
  const ExpertdMoeSegment* const segments_[1] = {&segment};
};

// A tensor among an op's arguments.
struct Operand {
  absl::string_view name;
  ExpertdTensor* tensor;  // Points into the arguments.
  bool output = false;
  // A call without tokens launches nothing. Its outputs that still have elements
  // are dense, and the caller fills them with this byte.
  uint8_t empty_fill = 0;
  // An output that is written only in part. The rest keeps what it held, and is never filled.
  bool partial = false;
};

using Operands = absl::InlinedVector<Operand, 9>;

class Step {
 public:
  // In the order of ExpertdOp.
  using Arguments =
      std::variant<ExpertdRouteArgs, ExpertdProjectArgs, FusedMoeCall, ExpertdMoeAlignBlockSizeArgs,
                   ExpertdMoePermuteArgs, ExpertdMoeUnpermuteArgs, ExpertdMoeSumArgs,
                   ExpertdPerTokenGroupQuantArgs, ExpertdIndexerKQuantAndCacheArgs,
                   ExpertdGatherIndexerKQuantCacheArgs, ExpertdFp8MqaLogitsArgs,
                   ExpertdFp8PagedMqaLogitsArgs, ExpertdTopKPerRowArgs, ExpertdIndexerSelectArgs>;

  explicit Step(const Arguments& arguments) : arguments_(arguments) {}

  ExpertdOp op() const { return static_cast<ExpertdOp>(arguments_.index()); }
  const Arguments& arguments() const { return arguments_; }

  // What a kernel takes. Valid until the step moves.
  const void* args() const;

  // Of a step that has passed its check. An empty one must not reach a kernel.
  int64_t tokens() const;
  bool empty() const { return tokens() == 0; }

  // Those that are present.
  Operands operands();

  // Does nothing for an op that reads no index.
  void set_status(ExpertdStatusRecord* status);

 private:
  Arguments arguments_;
};

absl::Status Check(const Step& step);

absl::string_view OpName(ExpertdOp op);  // "FusedMoe"

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_STEP_H_
