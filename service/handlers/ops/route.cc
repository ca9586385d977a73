#include "service/handlers/handlers.h"

namespace expertd::service {
namespace {

// The fields that both requests have.
template <typename Request>
ExpertdRouteArgs& DecodePlain(const Request& request, v1::RouteResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdRouteArgs>();
  Tensors& tensors = call.tensors();
  args.scale = 1;
  args.renormalize = request.renormalize();
  tensors.Input("logits", request.logits(), args.logits);
  tensors.check().Range("k", request.k(), 1, ops::kMaxTopK);
  const int64_t shape[] = {args.logits.shape[0], request.k()};
  tensors.Output("topk_weights", request.topk_weights(), args.topk_weights, {EXPERTD_F32, shape},
                 [&] { return response.mutable_topk_weights(); });
  tensors.check().Require(args.topk_weights.shape[1] == request.k(), "topk_weights has ",
                          args.topk_weights.shape[1], " columns, but k is ", request.k());
  tensors.Output("topk_ids", request.topk_ids(), args.topk_ids, {EXPERTD_I32, shape},
                 [&] { return response.mutable_topk_ids(); });
  if (request.has_token_expert_indices()) {
    tensors.Output("token_expert_indices", request.token_expert_indices(),
                   args.token_expert_indices, {EXPERTD_I32, shape},
                   [&] { return response.mutable_token_expert_indices(); });
  }
  return args;
}

}  // namespace

absl::Status Decode(const v1::TopkSoftmaxRequest& request, v1::RouteResponse& response,
                    Call& call) {
  return call.SetStep(DecodePlain(request, response, call));
}

absl::Status Decode(const v1::RouteRequest& request, v1::RouteResponse& response, Call& call) {
  ExpertdRouteArgs& args = DecodePlain(request, response, call);
  Tensors& tensors = call.tensors();
  tensors.Input("bias", request.bias(), args.bias);
  tensors.Input("expert_scale", request.expert_scale(), args.expert_scale);
  tensors.Input("is_padding", request.is_padding(), args.is_padding);
  tensors.Input("input_ids", request.input_ids(), args.input_ids);
  tensors.Input("tid2eid", request.tid2eid(), args.tid2eid);

  // These are narrowed below.
  ops::Checker& check = tensors.check();
  check.Range("scoring", request.scoring(), 0, v1::Scoring_MAX);
  check.Range("bias_mode", request.bias_mode(), 0, v1::BiasMode_MAX);
  check.Range("group_scoring", request.group_scoring(), 0, v1::GroupScoring_MAX);
  check.Range("n_group", request.n_group(), 0, ops::kMaxExperts);
  check.Range("topk_group", request.topk_group(), 0, ops::kMaxExperts);
  check.Range("shared_slots", request.shared_slots(), 0, ops::kMaxTopK - 1);
  if (!check.ok()) return check.status();

  args.scoring = static_cast<ExpertdScoring>(request.scoring());
  args.softcap = request.softcap();
  if (request.has_scale()) args.scale = request.scale();
  args.n_group = request.n_group();
  args.topk_group = request.topk_group();
  args.shared_slots = request.shared_slots();
  args.bias_on_logits = Present(args.bias) && request.bias_mode() == v1::BIAS_MODE_LOGITS;
  args.rank_by_logits = request.rank_by_logits();
  args.group_top2 = request.group_scoring() == v1::GROUP_SCORING_AUTO
                        ? Present(args.bias) && !args.bias_on_logits
                        : request.group_scoring() == v1::GROUP_SCORING_TOP2_SUM;
  args.defer_scale = request.defer_scale();
  return call.SetStep(args);
}

}  // namespace expertd::service
