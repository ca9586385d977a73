#include "kernels/ops/step.h"

#include "kernels/abi/support.h"
#include "kernels/ops/indexer/fp8_mqa_logits.h"
#include "kernels/ops/indexer/fp8_paged_mqa_logits.h"
#include "kernels/ops/indexer/gather_indexer_k_quant_cache.h"
#include "kernels/ops/indexer/indexer_k_quant_and_cache.h"
#include "kernels/ops/indexer/indexer_select.h"
#include "kernels/ops/indexer/per_token_group_quant.h"
#include "kernels/ops/indexer/top_k_per_row.h"
#include "kernels/ops/moe/fused_moe.h"
#include "kernels/ops/moe/moe_align_block_size.h"
#include "kernels/ops/moe/moe_permute.h"
#include "kernels/ops/moe/moe_sum.h"
#include "kernels/ops/moe/moe_unpermute.h"
#include "kernels/ops/routing/project.h"
#include "kernels/ops/routing/route.h"

namespace expertd::ops {
namespace {

Operand Partial(absl::string_view name, ExpertdTensor& tensor, bool partial = true) {
  return {.name = name, .tensor = &tensor, .output = true, .partial = partial};
}

// Each op's tensors. The first has a row for each token.

Operands List(ExpertdRouteArgs& args) {
  return {{"logits", &args.logits},
          {"bias", &args.bias},
          {"expert_scale", &args.expert_scale},
          {"is_padding", &args.is_padding},
          {"input_ids", &args.input_ids},
          {"tid2eid", &args.tid2eid},
          {"topk_weights", &args.topk_weights, true},
          {"topk_ids", &args.topk_ids, true},
          {"token_expert_indices", &args.token_expert_indices, true}};
}

Operands List(ExpertdProjectArgs& args) {
  return {{"x", &args.x},
          {"weight", &args.weight},
          {"bias", &args.bias},
          {"addend", &args.addend},
          {"out", &args.out, true}};
}

Operands List(FusedMoeCall& call) {
  ExpertdMoeSegment& segment = call.segment;
  return {{"x", &segment.x},
          {"topk_weights", &segment.topk_weights},
          {"topk_ids", &segment.topk_ids},
          {"expert_map", &segment.expert_map},
          {"addend", &segment.addend},
          {"out", &segment.out, true}};
}

Operands List(ExpertdMoeAlignBlockSizeArgs& args) {
  return {{"topk_ids", &args.topk_ids},
          {"expert_map", &args.expert_map},
          {"sorted_token_ids", &args.sorted_token_ids, true},
          {"expert_ids", &args.expert_ids, true, 0xff},
          {"num_tokens_post_pad", &args.num_tokens_post_pad, true}};
}

Operands List(ExpertdMoePermuteArgs& args) {
  return {{"x", &args.x},
          {"topk_ids", &args.topk_ids},
          {"expert_map", &args.expert_map},
          {"permuted", &args.permuted, true},
          {"expert_first_token_offset", &args.expert_first_token_offset, true},
          {"inv_permuted_idx", &args.inv_permuted_idx, true},
          {"permuted_idx", &args.permuted_idx, true}};
}

Operands List(ExpertdMoeUnpermuteArgs& args) {
  return {{"topk_weights", &args.topk_weights},
          {"permuted", &args.permuted},
          {"inv_permuted_idx", &args.inv_permuted_idx},
          {"expert_first_token_offset", &args.expert_first_token_offset},
          {"out", &args.out, true}};
}

Operands List(ExpertdMoeSumArgs& args) {
  return {{"x", &args.x},
          {"topk_ids", &args.topk_ids},
          {"expert_map", &args.expert_map},
          {"out", &args.out, true}};
}

Operands List(ExpertdPerTokenGroupQuantArgs& args) {
  return {{"x", &args.x}, {"values", &args.values, true}, {"scales", &args.scales, true}};
}

Operands List(ExpertdIndexerKQuantAndCacheArgs& args) {
  return {
      {"k", &args.k}, {"slot_mapping", &args.slot_mapping}, Partial("cache", args.cache.blocks)};
}

Operands List(ExpertdGatherIndexerKQuantCacheArgs& args) {
  return {Partial("keys", args.keys),
          Partial("key_scales", args.key_scales),
          {"cache", &args.cache.blocks},
          {"block_table", &args.block_table},
          {"cu_seq_lens", &args.cu_seq_lens}};
}

Operands List(ExpertdFp8MqaLogitsArgs& args) {
  return {{"q", &args.q},
          {"keys", &args.keys},
          {"key_scales", &args.key_scales},
          {"weights", &args.weights},
          {"row_starts", &args.row_starts},
          {"row_ends", &args.row_ends},
          Partial("logits", args.logits, !args.clean)};
}

Operands List(ExpertdFp8PagedMqaLogitsArgs& args) {
  return {{"weights", &args.weights},         {"q", &args.q},
          {"cache", &args.cache.blocks},      {"seq_lens", &args.seq_lens},
          {"block_table", &args.block_table}, Partial("logits", args.logits, !args.clean)};
}

Operands List(ExpertdTopKPerRowArgs& args) {
  return {{"logits", &args.logits},
          {"row_starts", &args.row_starts},
          {"row_ends", &args.row_ends},
          {"seq_lens", &args.seq_lens},
          {"index_offsets", &args.index_offsets},
          {"block_table", &args.block_table},
          {"cu_seq_lens", &args.cu_seq_lens},
          {"indices", &args.indices, true},
          {"raw_indices", &args.raw_indices, true}};
}

Operands List(ExpertdIndexerSelectArgs& args) {
  return {{"q", &args.q},
          {"weights", &args.weights},
          {"k", &args.k},
          {"slot_mapping", &args.slot_mapping},
          {"block_table", &args.block_table},
          {"cu_seq_lens", &args.cu_seq_lens},
          {"seq_lens", &args.seq_lens},
          Partial("cache", args.cache.blocks),
          {"indices", &args.indices, true}};
}

Operands List(Step::Arguments& arguments) {
  return std::visit([](auto& args) { return List(args); }, arguments);
}

}  // namespace

FusedMoeCall::FusedMoeCall(const StoredExperts& experts, const ExpertdFusedMoeArgs& options,
                           const ExpertdMoeSegment& tokens)
    : spec(experts.spec), args(options), segment(tokens) {
  args.experts = experts.handle;
  args.segments = segments_;
  args.segment_count = 1;
}

FusedMoeCall::FusedMoeCall(const FusedMoeCall& other)
    : FusedMoeCall({other.args.experts, other.spec}, other.args, other.segment) {}

FusedMoeCall& FusedMoeCall::operator=(const FusedMoeCall& other) {
  if (this == &other) return *this;
  spec = other.spec;
  args = other.args;
  args.segments = segments_;
  segment = other.segment;
  return *this;
}

const void* Step::args() const {
  if (const auto* call = std::get_if<FusedMoeCall>(&arguments_)) return &call->args;
  return std::visit([](const auto& args) -> const void* { return &args; }, arguments_);
}

int64_t Step::tokens() const {
  return List(const_cast<Arguments&>(arguments_))[0].tensor->shape[0];
}

Operands Step::operands() {
  Operands present;
  for (const Operand& operand : List(arguments_)) {
    if (Present(*operand.tensor)) present.push_back(operand);
  }
  return present;
}

void Step::set_status(ExpertdStatusRecord* status) {
  std::visit(
      [status](auto& args) {
        if constexpr (requires { args.segment; }) args.segment.status = status;
        if constexpr (requires { args.status; }) args.status = status;
      },
      arguments_);
}

absl::Status Check(const Step& step) {
  return std::visit(
      [](const auto& args) {
        if constexpr (requires { args.spec; }) {
          return Check(args.args, args.spec);
        } else {
          return Check(args);
        }
      },
      step.arguments());
}

absl::string_view OpName(ExpertdOp op) {
  static constexpr absl::string_view kNames[] = {"Route",
                                                 "Project",
                                                 "FusedMoe",
                                                 "MoeAlignBlockSize",
                                                 "MoePermute",
                                                 "MoeUnpermute",
                                                 "MoeSum",
                                                 "PerTokenGroupQuant",
                                                 "IndexerKQuantAndCache",
                                                 "GatherIndexerKQuantCache",
                                                 "Fp8MqaLogits",
                                                 "Fp8PagedMqaLogits",
                                                 "TopKPerRow",
                                                 "IndexerSelect"};
  static_assert(std::size(kNames) == std::variant_size_v<Step::Arguments>);
  return kNames[op];
}

}  // namespace expertd::ops
