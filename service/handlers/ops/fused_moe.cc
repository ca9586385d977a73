#include "service/base/status.h"
#include "service/handlers/layer_use.h"
#include "service/handlers/ops/decoder.h"

namespace expertd::service {
namespace {

absl::StatusOr<const ResidentExperts*> UseExperts(const v1::FusedMoeRequest& request, Call& call) {
  if (request.has_layer()) {
    EXPERTD_ASSIGN_OR_RETURN(const ModelLayer* const layer, UseLayer(request.layer(), {}, call));
    return &layer->routed;
  }
  if (!request.has_handle()) {
    return absl::InvalidArgumentError("the experts are missing: give a handle or a layer");
  }
  return call.UseExperts(request.handle());
}

}  // namespace

absl::Status Decode(const v1::FusedMoeRequest& request, v1::FusedMoeResponse& response,
                    Call& call) {
  EXPERTD_ASSIGN_OR_RETURN(const ResidentExperts* const experts, UseExperts(request, call));
  const ExpertdFusedMoeArgs options = {.first_expert = experts->first_expert,
                                       .global_experts = experts->global_experts,
                                       .weight_on_input = request.apply_router_weight_on_input()};
  auto& args =
      call.NewArguments<ops::FusedMoeCall>(experts->stored(), options, ExpertdMoeSegment{});
  ExpertdMoeSegment& segment = args.segment;
  Decoder decoder(request, response, segment, call);
  decoder.check().Require(!call.spread() || !Present(segment.expert_map),
                          "a layer that is spread over several GPUs takes no expert_map");
  decoder.Output(segment.out, {args.spec.dtype, {segment.x.shape[0], args.spec.hidden}});
  return call.SetStep(args);
}

}  // namespace expertd::service
