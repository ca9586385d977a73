#include "kernels/layer/moe_layer.h"
#include "service/base/status.h"
#include "service/handlers/handlers.h"
#include "service/handlers/layer_use.h"

namespace expertd::service {

absl::Status Decode(const v1::MoeLayerRequest& request, v1::MoeLayerResponse& response,
                    Call& call) {
  const LayerUse use = {.routed = !request.route_only() && !request.skip_routed_experts()};
  EXPERTD_ASSIGN_OR_RETURN(const ModelLayer* const layer,
                           UseLayer(request.layer(), request.options(), request.x(), use, call));
  auto& args = call.NewArguments<ops::MoeLayerArgs>();
  args.route_only = request.route_only();
  args.skip_shared = request.skip_shared_experts();
  args.skip_routed = request.skip_routed_experts();

  Tensors& tensors = call.tensors();
  tensors.Input("x", request.x(), args.x);
  tensors.Input("router_input", request.router_input(), args.router_input);
  tensors.Input("given_weights", request.given_weights(), args.given_weights);
  tensors.Input("given_ids", request.given_ids(), args.given_ids);
  const int64_t tokens = args.x.shape[0];
  const int64_t slots[] = {tokens, layer->view.top_k};
  if (!args.route_only || request.has_out()) {
    tensors.Output("out", request.out(), args.out,
                   {layer->view.routed.spec.dtype, {tokens, layer->hidden()}},
                   [&] { return response.mutable_out(); });
  }
  if (args.route_only || request.has_topk_weights()) {
    tensors.Output("topk_weights", request.topk_weights(), args.topk_weights, {EXPERTD_F32, slots},
                   [&] { return response.mutable_topk_weights(); });
  }
  if (args.route_only || request.has_topk_ids()) {
    tensors.Output("topk_ids", request.topk_ids(), args.topk_ids, {EXPERTD_I32, slots},
                   [&] { return response.mutable_topk_ids(); });
  }
  EXPERTD_RETURN_IF_ERROR(tensors.check().status());
  const ops::Layer& view = call.streamed() ? layer->streamed->view : layer->view;
  call.SetSteps([&view, &args](BumpAllocator& temporaries) {
    return ops::LayerSteps(view, args, temporaries);
  });
  return ops::Check(view, args);
}

}  // namespace expertd::service
