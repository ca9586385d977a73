#include "kernels/ops/weight_format.h"
#include "service/base/status.h"
#include "service/handlers/handlers.h"
#include "service/handlers/model_loader.h"

namespace expertd::service {
namespace {

static_assert(v1::WeightFormat_ARRAYSIZE == kWeightFormatCount);

void Describe(const ResidentExperts& experts, v1::ExpertsInfo& info) {
  const ExpertdExpertsSpec& spec = experts.weights.spec();
  info.set_device(experts.weights.device().name());
  info.set_dtype(static_cast<v1::DType>(spec.dtype));
  info.set_experts(spec.experts);
  info.set_hidden(spec.hidden);
  info.set_intermediate(spec.intermediate);
  info.set_first_expert(experts.first_expert);
  info.set_global_experts(experts.global_experts);
  info.set_bytes(experts.weights.bytes());
  info.set_format(static_cast<v1::WeightFormat>(spec.format));
}

void DescribeShare(const ModelLayer& share, v1::LayerShare& message) {
  message.set_device(share.device().name());
  message.set_first_expert(share.range().first);
  message.set_experts(share.range().count);
  message.set_bytes(share.bytes());
  message.set_cached(share.cached != nullptr);
}

void Describe(const Model& model, v1::Model& message) {
  message.set_name(model.name);
  message.set_family(model.family);
  message.set_bytes(model.bytes);
  message.set_fingerprint(model.fingerprint);
  message.set_router_fingerprint(model.router_fingerprint);
  message.mutable_shard()->set_index(model.shard.index);
  message.mutable_shard()->set_count(model.shard.count);
  for (const auto& [number, layer] : model.layers) {
    v1::LayerInfo& info = *message.add_layers();
    info.set_layer(number);
    Describe(layer.routed, *info.mutable_experts());
    info.set_hidden(layer.hidden());
    info.set_top_k(layer.view.top_k);
    if (!Present(layer.view.router)) info.set_routing(v1::LAYER_ROUTING_FRONTEND);
    if (Present(layer.view.routing.tid2eid)) info.set_routing(v1::LAYER_ROUTING_TOKEN_IDS);
    info.set_routed_scale(layer.view.routing.scale);
    if (layer.shared) info.set_shared_intermediate(layer.shared->spec().intermediate);
    for (const ModelLayer* const share : layer.shares()) {
      info.set_bytes(info.bytes() + share->bytes());
      if (share->cached != nullptr && info.stream_device().empty()) {
        info.set_stream_device(share->device().name());
        info.set_stream_tokens(share->cached->cache.options().stream_tokens.value_or(0));
      }
      if (!layer.peers.empty()) DescribeShare(*share, *info.add_shares());
    }
    v1::ExpertsInfo& experts = *info.mutable_experts();
    for (const ModelLayer& peer : layer.peers) {
      experts.set_experts(experts.experts() + peer.range().count);
      experts.set_bytes(experts.bytes() + peer.routed.weights.bytes());
    }
  }
}

absl::StatusOr<ExpertdActivation> DecodeActivation(const v1::Activation& message) {
  ops::ActivationOptions options = {.kind = static_cast<ExpertdActivationKind>(message.kind())};
  if (message.has_limit()) options.limit = message.limit();
  if (message.has_alpha()) options.alpha = message.alpha();
  if (message.has_beta()) options.beta = message.beta();
  if (message.has_linear_beta()) options.linear_beta = message.linear_beta();
  return ops::MakeActivation(options);
}

}  // namespace

absl::Status Handle(const v1::LoadExpertsRequest& request, v1::LoadExpertsResponse& response,
                    Daemon& daemon, Lease& lease) {
  ops::StackedExperts stacked = {.layout = static_cast<ops::GateLayout>(request.layout())};
  Tensors tensors;
  tensors.Input("w13", request.w13(), stacked.w13);
  tensors.Input("w2", request.w2(), stacked.w2);
  tensors.Input("b13", request.b13(), stacked.b13);
  tensors.Input("b2", request.b2(), stacked.b2);
  tensors.Input("w13_scale", request.w13_scale(), stacked.w13_scale);
  tensors.Input("w2_scale", request.w2_scale(), stacked.w2_scale);
  tensors.Input("w13_zeros", request.w13_zeros(), stacked.w13_zeros);
  tensors.Input("w2_zeros", request.w2_zeros(), stacked.w2_zeros);
  tensors.Input("w13_global_scale", request.w13_global_scale(), stacked.w13_global_scale);
  tensors.Input("w2_global_scale", request.w2_global_scale(), stacked.w2_global_scale);
  tensors.check().Range("format", request.format(), 0, v1::WeightFormat_MAX);
  tensors.check().Range("dtype", request.dtype(), 0, v1::DType_MAX);
  tensors.check().Range("layout", request.layout(), 0, v1::GateLayout_MAX);
  tensors.check().Range("activation", request.activation().kind(), 0, v1::ActivationKind_MAX);
  EXPERTD_RETURN_IF_ERROR(tensors.check().status());
  stacked.format = static_cast<ExpertdWeightFormat>(request.format());
  stacked.dtype = static_cast<ExpertdDType>(request.dtype());
  stacked.group_size = request.group_size();
  EXPERTD_ASSIGN_OR_RETURN(const auto activation, DecodeActivation(request.activation()));
  EXPERTD_ASSIGN_OR_RETURN(const ExpertdExpertsSpec spec, ops::MakeSpec(stacked, activation));
  EXPERTD_RETURN_IF_ERROR(tensors.Bind(lease));
  EXPERTD_ASSIGN_OR_RETURN(Device* const device, daemon.FindDevice(request.device()));

  EXPERTD_ASSIGN_OR_RETURN(Allowance allowance, lease.Reserve(device, ops::ExpertsBytes(spec)));
  EXPERTD_RETURN_IF_ERROR(tensors.MoveToHost(nullptr));
  const LoadExpertsOptions options = {activation, request.first_expert(), request.global_experts()};
  EXPERTD_ASSIGN_OR_RETURN(ResidentExperts loaded, LoadExperts(*device, stacked, options));
  EXPERTD_RETURN_IF_ERROR(lease.CheckLeavesRoom(device));
  loaded.rounding = daemon.rounding_of_handles;
  Describe(loaded, *response.mutable_info());
  auto experts = std::make_unique<ResidentExperts>(std::move(loaded));
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t handle,
                           lease.Add(std::move(experts), std::move(allowance)));
  response.set_handle(handle);
  return absl::OkStatus();
}

absl::Status Handle(const v1::ReleaseExpertsRequest& request, v1::ReleaseExpertsResponse&, Daemon&,
                    Lease& lease) {
  return lease.Release<ResidentExperts>("weights handle", request.handle());
}

absl::Status Handle(const v1::ListModelsRequest&, v1::ListModelsResponse& response, Daemon& daemon,
                    Lease& lease) {
  for (const ModelHold& each : daemon.models.List(lease.number())) {
    Describe(each->model, *response.add_models());
  }
  const ModelNames names = daemon.models.NamesOf(lease.number());
  response.mutable_model_names()->insert(names.begin(), names.end());
  return absl::OkStatus();
}

absl::Status Handle(const v1::LoadModelRequest& request, v1::LoadModelResponse& response,
                    Daemon& daemon, const std::function<bool()>& abandoned) {
  EXPERTD_ASSIGN_OR_RETURN(const ModelHold loaded, daemon.loader->Load(request.name(), abandoned));
  Describe(loaded->model, *response.mutable_model());
  return absl::OkStatus();
}

// It goes on without its caller, as calls have been refused already.
absl::Status Handle(const v1::UnloadModelRequest& request, v1::UnloadModelResponse&, Daemon& daemon,
                    const std::function<bool()>& /*abandoned*/) {
  return daemon.loader->Unload(request.name());
}

}  // namespace expertd::service
