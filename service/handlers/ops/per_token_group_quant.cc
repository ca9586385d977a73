#include <utility>

#include "service/base/status.h"
#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::PerTokenGroupQuantRequest& request,
                    v1::PerTokenGroupQuantResponse& response, Call& call) {
  auto& args = call.NewArguments<ExpertdPerTokenGroupQuantArgs>();
  Tensors& tensors = call.tensors();
  args.group_size = request.has_group_size() ? request.group_size() : int64_t{EXPERTD_KEY_GROUP};
  args.epsilon = request.has_epsilon() ? request.epsilon() : 1e-10F;
  args.ue8m0 = request.ue8m0();
  args.transposed_scales = request.transposed_scales();
  tensors.check().Range("group_size", args.group_size, 1, ops::kMaxQuantGroup);
  tensors.Input("x", request.x(), args.x);
  EXPERTD_RETURN_IF_ERROR(tensors.check().status());

  int64_t scales[] = {args.x.shape[0], args.x.shape[1] / args.group_size};
  if (args.transposed_scales) std::swap(scales[0], scales[1]);
  tensors.Output("values", request.values(), args.values,
                 {EXPERTD_F8_E4M3FN, {args.x.shape[0], args.x.shape[1]}},
                 [&] { return response.mutable_values(); });
  tensors.Output("scales", request.scales(), args.scales, {EXPERTD_F32, scales},
                 [&] { return response.mutable_scales(); });
  return call.SetStep(args);
}

}  // namespace expertd::service
