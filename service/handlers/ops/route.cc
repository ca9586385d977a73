#include "service/handlers/ops/decoder.h"

namespace expertd::service {
namespace {

// What TopkSoftmax and Route have in common.
template <typename Request>
ExpertdRouteArgs& DecodePlain(const Request& request, v1::RouteResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdRouteArgs>();
  Decoder decoder(request, response, args, call);
  decoder.check().Range("k", request.k(), 1, ops::kMaxTopK);
  const int64_t shape[] = {args.logits.shape[0], request.k()};
  decoder.Output(args.topk_weights, {EXPERTD_F32, shape});
  decoder.check().Require(args.topk_weights.shape[1] == request.k(), "topk_weights has ",
                          args.topk_weights.shape[1], " columns, but k is ", request.k());
  decoder.Output(args.topk_ids, {EXPERTD_I32, shape});
  decoder.Output(args.token_expert_indices, {EXPERTD_I32, shape});
  return args;
}

}  // namespace

absl::Status Decode(const v1::TopkSoftmaxRequest& request, v1::RouteResponse& response,
                    Call& call) {
  ExpertdRouteArgs& args = DecodePlain(request, response, call);
  args.scale = 1;
  return call.SetStep(args);
}

absl::Status Decode(const v1::RouteRequest& request, v1::RouteResponse& response, Call& call) {
  ExpertdRouteArgs& args = DecodePlain(request, response, call);
  // These are narrowed below.
  ops::Checker& check = call.tensors().check();
  check.Range("scoring", request.scoring(), 0, v1::Scoring_MAX);
  check.Range("bias_mode", request.bias_mode(), 0, v1::BiasMode_MAX);
  check.Range("group_scoring", request.group_scoring(), 0, v1::GroupScoring_MAX);
  check.Range("n_group", request.n_group(), 0, ops::kMaxExperts);
  check.Range("topk_group", request.topk_group(), 0, ops::kMaxExperts);
  check.Range("shared_slots", request.shared_slots(), 0, ops::kMaxTopK - 1);
  if (!check.ok()) return check.status();

  args.scoring = static_cast<ExpertdScoring>(request.scoring());
  args.n_group = request.n_group();
  args.topk_group = request.topk_group();
  args.shared_slots = request.shared_slots();
  args.bias_on_logits = Present(args.bias) && request.bias_mode() == v1::BIAS_MODE_LOGITS;
  args.group_top2 = request.group_scoring() == v1::GROUP_SCORING_AUTO
                        ? Present(args.bias) && !args.bias_on_logits
                        : request.group_scoring() == v1::GROUP_SCORING_TOP2_SUM;
  return call.SetStep(args);
}

}  // namespace expertd::service
