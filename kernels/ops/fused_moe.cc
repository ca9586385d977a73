#include "kernels/ops/fused_moe.h"

#include "kernels/ops/checker.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/step.h"

namespace expertd::ops {
namespace {

void CheckSegment(const ExpertdMoeSegment& segment, const ExpertdExpertsSpec& spec, int64_t k,
                  Checker& check) {
  const int64_t tokens = segment.x.shape[0];
  check.Input("x", segment.x, {spec.dtype}, {kAny, spec.hidden});
  check.TokenRows("x", segment.x);
  check.Input("topk_ids", segment.topk_ids, kIds, {tokens, k});
  check.TokenSlots("topk_ids", segment.topk_ids);
  check.Input("topk_weights", segment.topk_weights, {EXPERTD_F32},
              {tokens, segment.topk_ids.shape[1]});
  if (Present(segment.expert_map)) {
    check.Input("expert_map", segment.expert_map, {EXPERTD_I32}, {kAny});
    check.Size("expert_map", segment.expert_map.shape[0], "experts", 1, kMaxExperts);
  }
  check.OptionalInput("addend", segment.addend, {EXPERTD_F32}, {tokens, spec.hidden});
  check.Output("out", segment.out, {spec.dtype, EXPERTD_F32}, {tokens, spec.hidden});
}

}  // namespace

absl::Status Check(const ExpertdFusedMoeArgs& args, const ExpertdExpertsSpec& spec) {
  Checker check;
  check.Add(CheckExpertRange(spec, args.first_expert, args.global_experts));
  check.Range("the number of segments", args.segment_count, 1, EXPERTD_MAX_SEGMENTS);
  int64_t k = kAny;
  int64_t tokens = 0;
  for (int64_t i = 0; i < args.segment_count && check.ok(); ++i) {
    const ExpertdMoeSegment& segment = *args.segments[i];
    CheckSegment(segment, spec, k, check);
    if (!check.ok()) break;
    k = segment.topk_ids.shape[1];
    tokens += segment.x.shape[0];
  }
  check.Size("the call", tokens, "tokens", 0, kMaxTokens);
  check.Require(!args.weight_on_input || k == 1, "topk_ids has ", k,
                " slots a token, but apply_router_weight_on_input needs 1");
  return check.status();
}

absl::Status Check(const FusedMoeCall& call) { return Check(call.args, call.spec); }

std::string IndexLimit(const FusedMoeCall& call, ExpertdIndexTensor tensor) {
  const ExpertdTensor& map = call.segment.expert_map;
  if (tensor == EXPERTD_INDEX_TOPK_IDS && Present(map)) {
    return absl::StrCat("expert_map has ", map.shape[0], " experts");
  }
  if (tensor == EXPERTD_INDEX_TOPK_IDS && call.args.global_experts != call.spec.experts) {
    return absl::StrCat("these weights are part of ", call.args.global_experts, " experts");
  }
  return absl::StrCat("these weights have ", call.spec.experts, " experts");
}

}  // namespace expertd::ops
