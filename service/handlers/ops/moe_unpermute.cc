#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::MoeUnpermuteRequest& request, v1::MoeUnpermuteResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdMoeUnpermuteArgs>();
  Tensors& tensors = call.tensors();
  tensors.Input("permuted", request.permuted(), args.permuted);
  tensors.Input("topk_weights", request.topk_weights(), args.topk_weights);
  tensors.Input("inv_permuted_idx", request.inv_permuted_idx(), args.inv_permuted_idx);
  tensors.Input("expert_first_token_offset", request.expert_first_token_offset(),
                args.expert_first_token_offset);
  tensors.Output("out", request.out(), args.out,
                 {args.permuted.dtype, {args.topk_weights.shape[0], args.permuted.shape[1]}},
                 [&] { return response.mutable_out(); });
  return call.SetStep(args);
}

}  // namespace expertd::service
