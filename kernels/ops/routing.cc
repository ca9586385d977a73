// The checks of Route and Project.

#include "kernels/ops/checker.h"
#include "kernels/ops/step.h"

namespace expertd::ops {
namespace {

constexpr ExpertdDType kSignedIds[] = {EXPERTD_I32, EXPERTD_I64};

void CheckOptions(const ExpertdRouteArgs& args, Checker& check) {
  check.Range("scoring", args.scoring, EXPERTD_SOFTMAX, EXPERTD_PRESCORED);
  check.Finite("softcap", args.softcap);
  check.Require(args.softcap >= 0, "softcap is ", args.softcap, ", but must not be negative");
  check.Finite("scale", args.scale);
  check.Finite("epsilon", args.epsilon);
  check.Require(args.epsilon >= 0, "epsilon is ", args.epsilon, ", but must not be negative");
  check.Require(args.shared_slots == 0 || args.scale != 0,
                "scale is 0, but the weight of shared slots is divided by it");
  check.Require(!args.rank_by_logits || !Present(args.bias) || args.bias_on_logits,
                "rank_by_logits conflicts with a selection bias, which is added to scores");
}

void CheckGroups(const ExpertdRouteArgs& args, int64_t picks, Checker& check) {
  const int64_t experts = args.logits.shape[1];
  check.Range("n_group", args.n_group, 0, experts);
  if (!check.ok()) return;
  if (args.n_group <= 1) return check.Range("topk_group, without groups,", args.topk_group, 0, 1);
  check.Require(experts % args.n_group == 0, "n_group is ", args.n_group,
                ", which does not divide ", experts, " experts");
  check.Range("topk_group", args.topk_group, 1, args.n_group);
  const int64_t group_size = experts / args.n_group;
  check.Require(picks <= args.topk_group * group_size, "k picks ", picks,
                " experts, but the groups that are kept hold ", args.topk_group * group_size);
  check.Require(!args.group_top2 || group_size >= 2,
                "a group scores its two best experts, but n_group leaves one in each");
}

void CheckHashRouting(const ExpertdRouteArgs& args, int64_t picks, Checker& check) {
  check.Input("input_ids", args.input_ids, kSignedIds, {args.logits.shape[0]});
  check.Input("tid2eid", args.tid2eid, kSignedIds, {kAny, picks});
  check.Size("tid2eid", args.tid2eid.shape[0], "rows", 1, kMaxVocabulary);
  check.Require(args.n_group <= 1, "n_group conflicts with tid2eid, which ranks nothing");
}

}  // namespace

absl::Status Check(const ExpertdRouteArgs& args) {
  Checker check;
  const int64_t tokens = args.logits.shape[0];
  const int64_t experts = args.logits.shape[1];
  const int64_t k = args.topk_weights.shape[1];
  check.Input("logits", args.logits, kFloats, {kAny, kAny});
  check.Size("logits", tokens, "tokens", 0, kMaxTokens);
  check.Size("logits", experts, "experts", 1, kMaxExperts);
  check.Output("topk_weights", args.topk_weights, {EXPERTD_F32}, {tokens, kAny});
  check.Range("k", k, 1, kMaxTopK);
  if (!check.ok()) return check.status();

  check.Range("shared_slots", args.shared_slots, 0, k - 1);
  const int64_t picks = k - args.shared_slots;
  check.Require(picks <= experts, "k picks ", picks, " experts, but logits has ", experts);
  check.Output("topk_ids", args.topk_ids, kIds, {tokens, k});
  check.OptionalOutput("token_expert_indices", args.token_expert_indices, {EXPERTD_I32},
                       {tokens, k});
  check.OptionalInput("bias", args.bias, {EXPERTD_F32}, {experts});
  check.OptionalInput("expert_scale", args.expert_scale, {EXPERTD_F32}, {experts});
  check.OptionalInput("is_padding", args.is_padding, {EXPERTD_BOOL}, {tokens});
  CheckOptions(args, check);
  CheckGroups(args, picks, check);
  if (Present(args.input_ids) || Present(args.tid2eid)) CheckHashRouting(args, picks, check);
  return check.status();
}

std::string IndexLimit(const ExpertdRouteArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_INPUT_IDS) {
    return absl::StrCat("tid2eid has ", args.tid2eid.shape[0], " rows");
  }
  return absl::StrCat("logits has ", args.logits.shape[1], " experts");
}

absl::Status Check(const ExpertdProjectArgs& args) {
  Checker check;
  const int64_t tokens = args.x.shape[0];
  const int64_t outputs = args.weight.shape[0];
  check.Input("x", args.x, kFloats, {kAny, kAny});
  check.TokenRows("x", args.x);
  check.Input("weight", args.weight, {args.x.dtype, EXPERTD_F32}, {kAny, args.x.shape[1]});
  check.Size("weight", outputs, "rows", 1, kMaxWidth);
  check.OptionalInput("bias", args.bias, {EXPERTD_F32}, {outputs});
  check.OptionalInput("addend", args.addend, {EXPERTD_F32}, {tokens, outputs});
  check.Output("out", args.out, {args.x.dtype, EXPERTD_F32}, {tokens, outputs});
  check.Finite("rms_epsilon", args.rms_epsilon);
  check.Require(args.rms_epsilon >= 0, "rms_epsilon is ", args.rms_epsilon,
                ", but must not be negative");
  return check.status();
}

}  // namespace expertd::ops
