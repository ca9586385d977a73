#include "service/models/mappable_layer.h"

#include <cstring>
#include <utility>
#include <vector>

#include "kernels/layer/layer_memory.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"

namespace expertd::service {
namespace {

constexpr uint64_t kExportedPage = 2 << 20;

uint64_t MappableBytes(const Device& device, ops::Layer view) {
  return RoundUp(layer::LayOutLayer(*device.module().sharing, view, nullptr).bytes, kExportedPage);
}

// It writes nothing to `memory`, which may be empty.
absl::StatusOr<ModelLayer> PlaceLayer(ops::Layer view, Device& device, Buffer memory) {
  const layer::LayerMemory parts =
      layer::LayOutLayer(*device.module().sharing, view, memory.data());
  EXPERTD_ASSIGN_OR_RETURN(Experts routed, device.PlaceExperts(view.routed.spec, parts.routed));
  std::optional<Experts> shared;
  if (view.shared.spec.experts != 0) {
    EXPERTD_ASSIGN_OR_RETURN(shared, device.PlaceExperts(view.shared.spec, parts.shared));
  }
  ModelLayer layer = AssembleLayer(view, std::move(routed), std::move(shared), std::move(memory));
  layer.mappable = true;
  return layer;
}

absl::StatusOr<bool> HasTensors(const ModelLayer& layer, ops::Layer on_host) {
  ops::Layer placed = layer.view;
  std::vector<char> held;
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, layer.device().CreateStream());
  const auto wanted = layer::TensorsOf(on_host), found = layer::TensorsOf(placed);
  for (size_t i = 0; i < wanted.size(); ++i) {
    held.resize(layer::BytesOf(*wanted[i]));
    if (held.empty()) continue;
    EXPERTD_RETURN_IF_ERROR(stream.Copy(held.data(), found[i]->data, held.size()));
    EXPERTD_RETURN_IF_ERROR(stream.Synchronize());
    if (std::memcmp(held.data(), wanted[i]->data, held.size()) != 0) return false;
  }
  return true;
}

absl::StatusOr<bool> HasExperts(const Experts& experts, const Checkpoint& checkpoint,
                                absl::Span<const StoredExpert> stored,
                                const std::function<bool()>& cancelled) {
  bool same = true;
  const auto compare = [&](int64_t index, const ExpertdExpertSource& source) -> absl::Status {
    if (!same) return absl::OkStatus();
    EXPERTD_ASSIGN_OR_RETURN(same, experts.Holds(index, source));
    return absl::OkStatus();
  };
  EXPERTD_RETURN_IF_ERROR(ForEachExpert(checkpoint, stored, cancelled, compare));
  return same;
}

}  // namespace

absl::StatusOr<Cost> MappableCost(const Checkpoint& checkpoint, const StoredLayer& stored,
                                  Device& device, int64_t tokens) {
  Converter converter;
  const ops::Layer view = checkpoint.ReadLayer(stored, converter);
  EXPERTD_RETURN_IF_ERROR(converter.status());
  EXPERTD_ASSIGN_OR_RETURN(const ModelLayer sketch, PlaceLayer(view, device, {}));
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t workspace,
                           WorkspaceBytes(sketch.view, kResident, device, tokens));
  return Cost{MappableBytes(device, view), device.Footprint(workspace)};
}

absl::StatusOr<ModelLayer> CreateMappableLayer(const Checkpoint& checkpoint,
                                               const StoredLayer& stored, Device& device) {
  Converter converter;
  const ops::Layer on_host = checkpoint.ReadLayer(stored, converter);
  EXPERTD_RETURN_IF_ERROR(converter.status());
  EXPERTD_ASSIGN_OR_RETURN(Buffer memory,
                           device.Allocate(MappableBytes(device, on_host), {.exported = true}));
  EXPERTD_ASSIGN_OR_RETURN(ModelLayer layer, PlaceLayer(on_host, device, std::move(memory)));
  EXPERTD_RETURN_IF_ERROR(UploadTensors(device, on_host, layer.view));
  checkpoint.Evict(stored);
  return layer;
}

absl::StatusOr<std::optional<ModelLayer>> AdoptLayer(const Checkpoint& checkpoint,
                                                     const StoredLayer& stored, HeldLayer held,
                                                     const std::function<bool()>& cancelled) {
  Converter converter;
  const ops::Layer on_host = checkpoint.ReadLayer(stored, converter);
  EXPERTD_RETURN_IF_ERROR(converter.status());
  if (held.memory.bytes() < MappableBytes(*held.device, on_host)) return std::nullopt;
  EXPERTD_ASSIGN_OR_RETURN(ModelLayer layer,
                           PlaceLayer(on_host, *held.device, std::move(held.memory)));
  EXPERTD_ASSIGN_OR_RETURN(bool same, HasTensors(layer, on_host));
  checkpoint.Evict(stored);
  if (same && layer.shared) {
    EXPERTD_ASSIGN_OR_RETURN(same, HasExperts(*layer.shared, checkpoint, stored.shared, cancelled));
  }
  if (same) {
    EXPERTD_ASSIGN_OR_RETURN(
        same, HasExperts(layer.routed.weights, checkpoint, checkpoint.Routed(stored), cancelled));
  }
  if (!same) return std::nullopt;
  return std::optional(std::move(layer));
}

}  // namespace expertd::service
