#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::MoeSumRequest& request, v1::MoeSumResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdMoeSumArgs>();
  Tensors& tensors = call.tensors();
  args.scale = request.has_scale() ? request.scale() : 1;
  tensors.Input("x", request.x(), args.x);
  tensors.Input("topk_ids", request.topk_ids(), args.topk_ids);
  tensors.Input("expert_map", request.expert_map(), args.expert_map);
  tensors.Output("out", request.out(), args.out, {args.x.dtype, {args.x.shape[0], args.x.shape[2]}},
                 [&] { return response.mutable_out(); });
  return call.SetStep(args);
}

}  // namespace expertd::service
