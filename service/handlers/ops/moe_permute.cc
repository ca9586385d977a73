#include "service/base/status.h"
#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::MoePermuteRequest& request, v1::MoePermuteResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdMoePermuteArgs>();
  Tensors& tensors = call.tensors();
  args.num_experts = request.num_experts();
  args.drop_invalid_ids = request.drop_invalid_ids();
  const int64_t local =
      request.num_local_experts() != 0 ? request.num_local_experts() : args.num_experts;
  tensors.check().Range("num_experts", args.num_experts, 1, ops::kMaxExperts);
  tensors.check().Range("num_local_experts", local, 1, args.num_experts);
  tensors.Input("x", request.x(), args.x);
  tensors.Input("topk_ids", request.topk_ids(), args.topk_ids);
  tensors.Input("expert_map", request.expert_map(), args.expert_map);
  EXPERTD_RETURN_IF_ERROR(tensors.check().status());

  const int64_t slots = ops::ElementCount(args.topk_ids);
  ExpertdTensor& offsets = args.expert_first_token_offset;
  tensors.Output("permuted", request.permuted(), args.permuted,
                 {args.x.dtype, {slots, args.x.shape[1]}},
                 [&] { return response.mutable_permuted(); });
  tensors.Output("expert_first_token_offset", request.expert_first_token_offset(), offsets,
                 {EXPERTD_I64, {local + 1}},
                 [&] { return response.mutable_expert_first_token_offset(); });
  tensors.check().Require(offsets.shape[0] == local + 1, "expert_first_token_offset has ",
                          offsets.shape[0], " entries, but ", local, " local experts need ",
                          local + 1);
  tensors.Output("inv_permuted_idx", request.inv_permuted_idx(), args.inv_permuted_idx,
                 {EXPERTD_I32, {args.topk_ids.shape[0], args.topk_ids.shape[1]}},
                 [&] { return response.mutable_inv_permuted_idx(); });
  tensors.Output("permuted_idx", request.permuted_idx(), args.permuted_idx, {EXPERTD_I32, {slots}},
                 [&] { return response.mutable_permuted_idx(); });
  return call.SetStep(args);
}

}  // namespace expertd::service
