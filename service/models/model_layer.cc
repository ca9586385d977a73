#include "service/models/model_layer.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/layer/layer_memory.h"
#include "kernels/ops/tensor.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/device/staging.h"

namespace expertd::service {
namespace {

constexpr int64_t kSlabBytes = int64_t{256} << 20;

// `copy` may be null.
absl::Status StoreExperts(const Checkpoint& checkpoint, absl::Span<const StoredExpert> stored,
                          const std::function<bool()>& cancelled, Experts& experts,
                          StreamedLayer* copy) {
  const auto store = [&](int64_t index, const ExpertdExpertSource& source) {
    EXPERTD_RETURN_IF_ERROR(experts.Store(index, source));
    return copy == nullptr ? absl::OkStatus() : copy->policy.Store(experts, index, source);
  };
  return ForEachExpert(checkpoint, stored, cancelled, store);
}

absl::StatusOr<uint64_t> CallBytes(const ops::Layer& layer, const StagePolicy& policy,
                                   Device& device, int64_t tokens) {
  const int64_t hidden = layer.hidden();
  BumpAllocator counter(nullptr);
  const auto staged = [&](ExpertdDType dtype, int64_t columns) {
    const ExpertdTensor view = ops::DenseView(nullptr, dtype, {tokens, columns});
    if (!device.is_host()) counter.Take<char>(LayOutCopy(view).bytes);
    return view;
  };
  const ExpertdDType dtype = layer.routed.spec.dtype;
  ops::MoeLayerArgs args = {
      .x = staged(dtype, hidden),
      .router_input = layer.rms_epsilon > 0 ? staged(dtype, hidden) : ExpertdTensor{},
      .out = staged(EXPERTD_F32, hidden)};
  const bool routes = Present(layer.router);
  (routes ? args.topk_weights : args.given_weights) = staged(EXPERTD_F32, layer.top_k);
  (routes ? args.topk_ids : args.given_ids) = staged(EXPERTD_I64, layer.top_k);
  if (Present(layer.routing.tid2eid)) {
    args.input_ids = ops::DenseView(staged(EXPERTD_I64, 1).data, EXPERTD_I64, {tokens});
  }
  Stages stages;
  for (const ops::Step& step : ops::LayerSteps(layer, args, counter))
    policy.Append(step, counter, stages);
  uint64_t scratch_bytes = 0;
  for (const Stage& stage : stages) {
    const ops::Step* const step = stage.step();
    if (step == nullptr) continue;
    EXPERTD_ASSIGN_OR_RETURN(const KernelChoice choice,
                             device.ChooseKernel(step->op(), step->args()));
    scratch_bytes = std::max(scratch_bytes, choice.scratch_bytes);
  }
  counter.Take<char>(scratch_bytes);
  return counter.bytes();
}

// The layer without experts, and the memory of its other tensors.
absl::StatusOr<Buffer> UploadLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                                   Device& device, ops::Layer& view) {
  Converter converter;
  const ops::Layer on_host = view = checkpoint.ReadLayer(stored, converter);
  EXPERTD_RETURN_IF_ERROR(converter.status());
  BumpAllocator counter(nullptr);
  layer::PlaceTensors(view, counter);
  EXPERTD_ASSIGN_OR_RETURN(Buffer tensors, device.Allocate(counter.bytes()));
  BumpAllocator memory(tensors.data());
  layer::PlaceTensors(view, memory);
  EXPERTD_RETURN_IF_ERROR(UploadTensors(device, on_host, view));
  checkpoint.Evict(stored);
  return tensors;
}

}  // namespace

absl::Status UploadTensors(Device& device, ops::Layer on_host, ops::Layer placed) {
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, device.CreateStream());
  const auto from = layer::TensorsOf(on_host), to = layer::TensorsOf(placed);
  absl::Status status;
  for (size_t i = 0; i < from.size(); ++i)
    status.Update(stream.Copy(to[i]->data, from[i]->data, layer::BytesOf(*from[i])));
  status.Update(stream.Synchronize());  // Also after a failure: earlier copies may be under way.
  return status;
}

ModelLayer AssembleLayer(ops::Layer view, Experts routed, std::optional<Experts> shared,
                         Buffer memory) {
  view.routed.handle = routed.handle();
  view.shared.handle = shared ? shared->handle() : nullptr;
  view.slab_tokens = kSlabBytes / (4 * view.hidden());
  return {.view = view,
          .routed = {std::move(routed), view.first_expert, view.experts()},
          .shared = std::move(shared),
          .memory = std::move(memory)};
}

absl::Status ForEachExpert(
    const Checkpoint& checkpoint, absl::Span<const StoredExpert> stored,
    const std::function<bool()>& cancelled,
    absl::FunctionRef<absl::Status(int64_t, const ExpertdExpertSource&)> use) {
  for (int64_t e = 0; e < std::ssize(stored); ++e) {
    if (cancelled && cancelled()) return absl::CancelledError("the load was stopped");
    Converter converter;
    const ExpertdExpertSource source = checkpoint.ReadExpert(stored[e], converter);
    EXPERTD_RETURN_IF_ERROR(converter.status());
    EXPERTD_RETURN_IF_ERROR(use(e, source));
    checkpoint.Evict(stored[e]);
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelLayer> CreateLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                                       Device& device) {
  ops::Layer view = {};
  EXPERTD_ASSIGN_OR_RETURN(Buffer tensors, UploadLayer(checkpoint, stored, device, view));
  EXPERTD_ASSIGN_OR_RETURN(Experts routed, device.CreateExperts(view.routed.spec));
  std::optional<Experts> shared;
  if (!stored.shared.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(shared, device.CreateExperts(view.shared.spec));
  }
  return AssembleLayer(view, std::move(routed), std::move(shared), std::move(tensors));
}

// It has no slabs, since each would fetch the weights again.
absl::StatusOr<std::unique_ptr<StreamedLayer>> CreateStreamedLayer(const Checkpoint& checkpoint,
                                                                   const StoredLayer& stored,
                                                                   const ModelLayer& on_host,
                                                                   StreamingSlots& slots) {
  auto layer = std::make_unique<StreamedLayer>(StreamedLayer{.policy = StreamingPolicy(slots)});
  EXPERTD_ASSIGN_OR_RETURN(layer->tensors,
                           UploadLayer(checkpoint, stored, slots.device(), layer->view));
  layer->view.routed = on_host.view.routed;
  layer->view.shared = on_host.view.shared;
  EXPERTD_RETURN_IF_ERROR(layer->policy.Add(on_host.routed.weights));
  if (on_host.shared) EXPERTD_RETURN_IF_ERROR(layer->policy.Add(*on_host.shared));
  return layer;
}

absl::Status FillLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                       const std::function<bool()>& cancelled, ModelLayer& layer) {
  StreamedLayer* const copy = layer.streamed.get();
  EXPERTD_RETURN_IF_ERROR(
      StoreExperts(checkpoint, checkpoint.Routed(stored), cancelled, layer.routed.weights, copy));
  if (!layer.shared) return absl::OkStatus();
  return StoreExperts(checkpoint, stored.shared, cancelled, *layer.shared, copy);
}

absl::StatusOr<uint64_t> WorkspaceBytes(const ops::Layer& layer, const StagePolicy& policy,
                                        Device& device, int64_t tokens) {
  // The kernels for a few tokens can need more than those for many.
  constexpr int64_t kFewTokens = 32;
  uint64_t most = 0;
  for (int64_t count = tokens; count > 0; count = std::min(count - 1, kFewTokens)) {
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t bytes, CallBytes(layer, policy, device, count));
    most = std::max(most, bytes);
  }
  return most;
}

}  // namespace expertd::service
