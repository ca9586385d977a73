#include "kernels/layer/moe_layer.h"
#include "service/base/status.h"
#include "service/handlers/layer_use.h"
#include "service/handlers/ops/decoder.h"

namespace expertd::service {

absl::Status Decode(const v1::MoeLayerRequest& request, v1::MoeLayerResponse& response,
                    Call& call) {
  const LayerUse use = {.routed = !request.route_only() && !request.skip_routed_experts()};
  EXPERTD_ASSIGN_OR_RETURN(const ModelLayer* const layer, UseLayer(request.layer(), use, call));
  auto& args = call.NewArguments<ops::MoeLayerArgs>();
  Decoder decoder(request, response, args, call);
  args.skip_shared = request.skip_shared_experts();
  args.skip_routed = request.skip_routed_experts();

  const int64_t tokens = args.x.shape[0];
  const int64_t slots[] = {tokens, layer->view.top_k};
  if (!args.route_only || request.has_out()) {
    decoder.Output(args.out, {layer->view.routed.spec.dtype, {tokens, layer->hidden()}});
  }
  if (args.route_only || request.has_topk_weights()) {
    decoder.Output(args.topk_weights, {EXPERTD_F32, slots});
  }
  if (args.route_only || request.has_topk_ids()) {
    decoder.Output(args.topk_ids, {EXPERTD_I32, slots});
  }
  EXPERTD_RETURN_IF_ERROR(decoder.check().status());
  const ops::Layer& view = layer->view;
  call.SetSteps([&view, &args](BumpAllocator& temporaries) {
    return ops::LayerSteps(view, args, temporaries);
  });
  ops::Layer checked = view;
  if (call.spread()) {
    for (const ModelLayer& peer : layer->peers) checked.routed.spec.experts += peer.range().count;
  }
  return ops::Check(checked, args);
}

}  // namespace expertd::service
