#include "kernels/ops/indexer/indexer_checks.h"
#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::Fp8PagedMqaLogitsRequest& request, v1::Fp8MqaLogitsResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdFp8PagedMqaLogitsArgs>();
  Tensors& tensors = call.tensors();
  args.clean = request.clean();
  tensors.Cache(request.cache(), args.cache, Access::kRead);
  tensors.Input("q", request.q(), args.q);
  tensors.Input("weights", request.weights(), args.weights);
  tensors.Input("seq_lens", request.seq_lens(), args.seq_lens);
  tensors.Input("block_table", request.block_table(), args.block_table);
  tensors.Output(
      "logits", request.logits(), args.logits,
      {EXPERTD_F32, {args.weights.shape[0], ops::TableKeys(args.block_table, args.cache)}},
      [&] { return response.mutable_logits(); },
      args.clean ? Written::kUnlessFailed : Written::kInPart);
  return call.SetStep(args);
}

}  // namespace expertd::service
