// The requests that sort slots and sum them.

#include <algorithm>

#include "kernels/ops/sort.h"
#include "service/base/status.h"
#include "service/handlers/ops/decoder.h"

namespace expertd::service {

absl::Status Decode(const v1::MoeAlignBlockSizeRequest& request,
                    v1::MoeAlignBlockSizeResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdMoeAlignBlockSizeArgs>();
  Decoder decoder(request, response, args, call);
  EXPERTD_RETURN_IF_ERROR(decoder.check().status());
  EXPERTD_ASSIGN_OR_RETURN(const int64_t length, ops::SortedLength(args));
  decoder.Output(args.sorted_token_ids, {EXPERTD_I32, {length}});
  // A longer one fails the check.
  const int64_t given = std::min(args.sorted_token_ids.shape[0], ops::kMaxSortedLength);
  decoder.Output(args.expert_ids, {EXPERTD_I32, {CeilDiv(given, args.block_size)}});
  decoder.Output(args.num_tokens_post_pad, {EXPERTD_I32, {1}});
  return call.SetStep(args);
}

absl::Status Decode(const v1::MoePermuteRequest& request, v1::MoePermuteResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdMoePermuteArgs>();
  Decoder decoder(request, response, args, call);
  const int64_t local =
      request.num_local_experts() != 0 ? request.num_local_experts() : args.num_experts;
  ops::Checker& check = decoder.check();
  check.Range("num_experts", args.num_experts, 1, ops::kMaxExperts);
  check.Range("num_local_experts", local, 1, args.num_experts);
  EXPERTD_RETURN_IF_ERROR(check.status());

  const int64_t slots = ops::ElementCount(args.topk_ids);
  ExpertdTensor& offsets = args.expert_first_token_offset;
  decoder.Output(args.permuted, {args.x.dtype, {slots, args.x.shape[1]}});
  decoder.Output(offsets, {EXPERTD_I64, {local + 1}});
  check.Require(offsets.shape[0] == local + 1, "expert_first_token_offset has ", offsets.shape[0],
                " entries, but ", local, " local experts need ", local + 1);
  decoder.Output(args.inv_permuted_idx,
                 {EXPERTD_I32, {args.topk_ids.shape[0], args.topk_ids.shape[1]}});
  decoder.Output(args.permuted_idx, {EXPERTD_I32, {slots}});
  return call.SetStep(args);
}

absl::Status Decode(const v1::MoeUnpermuteRequest& request, v1::MoeUnpermuteResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdMoeUnpermuteArgs>();
  Decoder decoder(request, response, args, call);
  decoder.Output(args.out,
                 {args.permuted.dtype, {args.topk_weights.shape[0], args.permuted.shape[1]}});
  return call.SetStep(args);
}

absl::Status Decode(const v1::MoeSumRequest& request, v1::MoeSumResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdMoeSumArgs>();
  Decoder decoder(request, response, args, call);
  decoder.Output(args.out, {args.x.dtype, {args.x.shape[0], args.x.shape[2]}});
  return call.SetStep(args);
}

}  // namespace expertd::service
