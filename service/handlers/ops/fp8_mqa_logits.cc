#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::Fp8MqaLogitsRequest& request, v1::Fp8MqaLogitsResponse& response,
                    Call& call) {
  auto& args = call.NewArguments<ExpertdFp8MqaLogitsArgs>();
  Tensors& tensors = call.tensors();
  args.relative = request.relative();
  args.clean = request.clean();
  tensors.Input("q", request.q(), args.q);
  tensors.Input("keys", request.keys(), args.keys);
  tensors.Input("key_scales", request.key_scales(), args.key_scales);
  tensors.Input("weights", request.weights(), args.weights);
  tensors.Input("row_starts", request.row_starts(), args.row_starts);
  tensors.Input("row_ends", request.row_ends(), args.row_ends);
  tensors.Output(
      "logits", request.logits(), args.logits, {EXPERTD_F32, {args.q.shape[0], args.keys.shape[0]}},
      [&] { return response.mutable_logits(); },
      args.clean ? Written::kUnlessFailed : Written::kInPart);
  return call.SetStep(args);
}

}  // namespace expertd::service
