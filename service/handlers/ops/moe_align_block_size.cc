#include "kernels/ops/moe/moe_align_block_size.h"
#include "service/base/status.h"
#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::MoeAlignBlockSizeRequest& request,
                    v1::MoeAlignBlockSizeResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdMoeAlignBlockSizeArgs>();
  Tensors& tensors = call.tensors();
  args.num_experts = request.num_experts();
  args.drop_invalid_ids = request.drop_invalid_ids();
  args.block_size = request.block_size();
  tensors.Input("topk_ids", request.topk_ids(), args.topk_ids);
  tensors.Input("expert_map", request.expert_map(), args.expert_map);
  EXPERTD_RETURN_IF_ERROR(tensors.check().status());
  EXPERTD_ASSIGN_OR_RETURN(const int64_t length, ops::SortedLength(args));
  tensors.Output("sorted_token_ids", request.sorted_token_ids(), args.sorted_token_ids,
                 {EXPERTD_I32, {length}}, [&] { return response.mutable_sorted_token_ids(); });
  // A longer one fails the check.
  const int64_t given = std::min(args.sorted_token_ids.shape[0], ops::kMaxSortedLength);
  tensors.Output("expert_ids", request.expert_ids(), args.expert_ids,
                 {EXPERTD_I32, {CeilDiv(given, args.block_size)}},
                 [&] { return response.mutable_expert_ids(); });
  tensors.Output("num_tokens_post_pad", request.num_tokens_post_pad(), args.num_tokens_post_pad,
                 {EXPERTD_I32, {1}}, [&] { return response.mutable_num_tokens_post_pad(); });
  return call.SetStep(args);
}

}  // namespace expertd::service
