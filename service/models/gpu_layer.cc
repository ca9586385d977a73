#include "service/models/gpu_layer.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/image/pack.h"
#include "kernels/layer/layer_memory.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"

namespace expertd::service {
namespace {

constexpr uint64_t kExportedPage = 2 << 20;

uint64_t LayerBytes(ops::Layer view, bool exported) {
  return RoundUp(layer::LayOutLayer(view, nullptr).bytes, exported ? kExportedPage : 1);
}

absl::StatusOr<ops::Layer> ReadLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                                     ExpertRange experts, bool cached, Converter& converter) {
  ops::Layer view = checkpoint.ReadLayer(stored, converter);
  EXPERTD_RETURN_IF_ERROR(converter.status());
  view.first_expert = experts.first;
  view.routed.spec.experts = experts.count;
  view.routed.cached = cached;
  return view;
}

// It writes nothing to `memory`, which may be empty.
absl::StatusOr<ModelLayer> PlaceLayer(ops::Layer view, Device& device, Buffer memory) {
  const layer::LayerMemory parts = layer::LayOutLayer(view, memory.data());
  EXPERTD_ASSIGN_OR_RETURN(Experts routed, device.PlaceExperts(view.routed.spec, parts.routed));
  std::optional<Experts> shared;
  if (view.shared.spec.experts != 0) {
    EXPERTD_ASSIGN_OR_RETURN(shared, device.PlaceExperts(view.shared.spec, parts.shared));
  }
  return AssembleLayer(view, std::move(routed), std::move(shared), std::move(memory));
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

absl::StatusOr<bool> HasImages(const Experts& experts, const void* images,
                               const Checkpoint& checkpoint, absl::Span<const StoredExpert> stored,
                               const std::function<bool()>& cancelled) {
  const uint64_t bytes = ImageBytes(experts.spec());
  const auto compare = [&](int64_t index, const ExpertdExpertSource& source) -> absl::Status {
    const auto both = std::make_unique_for_overwrite<char[]>(2 * bytes);
    PackImage(experts.spec(), source, both.get());
    EXPERTD_ASSIGN_OR_RETURN(Stream stream, experts.device().CreateStream());
    EXPERTD_RETURN_IF_ERROR(
        stream.Copy(&both[bytes], static_cast<const char*>(images) + index * bytes, bytes));
    EXPERTD_RETURN_IF_ERROR(stream.Synchronize());
    return std::memcmp(both.get(), &both[bytes], bytes) == 0 ? absl::OkStatus()
                                                             : absl::AlreadyExistsError("");
  };
  absl::Status status =
      ForEachExpert(checkpoint, stored, ThreadsForImages(bytes), cancelled, compare);
  if (!status.ok() && !absl::IsAlreadyExists(status)) return status;
  return status.ok();
}

}  // namespace

layer::CacheShape CacheShapeOf(const Checkpoint& checkpoint, const StoredLayer& stored,
                               ExpertRange experts, int64_t tokens) {
  const ExpertdExpertsSpec spec = checkpoint.Spec(Checkpoint::Routed(stored, experts));
  return {.experts = spec.experts,
          .hidden = spec.hidden,
          .top_k = checkpoint.settings().top_k,
          .tokens = tokens};
}

absl::StatusOr<Cost> GpuLayerCost(const Checkpoint& checkpoint, const StoredLayer& stored,
                                  Device& device, GpuLayerOptions options, int64_t tokens) {
  Converter converter;
  EXPERTD_ASSIGN_OR_RETURN(const ops::Layer view, ReadLayer(checkpoint, stored, options.experts,
                                                            options.cached, converter));
  EXPERTD_ASSIGN_OR_RETURN(const ModelLayer sketch, PlaceLayer(view, device, {}));
  const CachedStages stages({CacheShapeOf(checkpoint, stored, options.experts, tokens)});
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t workspace,
                           WorkspaceBytes(sketch.view, stages, device, tokens));
  return Cost{device.Footprint(LayerBytes(view, options.exported)), device.Footprint(workspace)};
}

absl::StatusOr<ModelLayer> CreateGpuLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                                          Device& device, GpuLayerOptions options) {
  Converter converter;
  EXPERTD_ASSIGN_OR_RETURN(const ops::Layer on_host, ReadLayer(checkpoint, stored, options.experts,
                                                               options.cached, converter));
  // A frontend maps even a layer that has nothing here.
  const uint64_t bytes =
      std::max<uint64_t>(LayerBytes(on_host, options.exported), options.exported);
  EXPERTD_ASSIGN_OR_RETURN(Buffer memory, device.Allocate(bytes, {.exported = options.exported}));
  EXPERTD_ASSIGN_OR_RETURN(ModelLayer layer, PlaceLayer(on_host, device, std::move(memory)));
  EXPERTD_RETURN_IF_ERROR(UploadTensors(device, on_host, layer.view));
  checkpoint.Evict(stored);
  return layer;
}

absl::Status JoinCache(ExpertCache& cache, int64_t number, ModelLayer& layer) {
  EXPERTD_ASSIGN_OR_RETURN(layer.routed.weights,
                           cache.gpu().PlaceExperts(layer.view.routed.spec, cache.slots().data()));
  layer.view.routed.handle = layer.routed.weights.handle();
  const layer::CacheShape& shape = cache.options().shape;
  layer.cached = std::make_unique<CachedLayer>(
      CachedLayer{cache, CachedStages({shape, &cache, number}),
                  CachedStages({shape, &cache, number, /*cpu_only=*/true})});
  return absl::OkStatus();
}

absl::Status JoinPeers(ModelLayer& layer) {
  bool direct = true;
  for (const ModelLayer& peer : layer.peers) {
    if (!layer.device().CanJoin(peer.device())) return absl::OkStatus();
    EXPERTD_ASSIGN_OR_RETURN(const bool each, layer.device().Join(peer.device()));
    direct &= each;
  }
  const std::vector<const ModelLayer*> shares = layer.shares();
  const auto stages = [&](CachedStages CachedLayer::* kind) {
    std::vector<SpreadStages::Share> parts;
    parts.reserve(shares.size());
    for (const ModelLayer* const share : shares) {
      parts.push_back({&share->device(), share->view.routed, share->view.first_expert,
                       share->cached == nullptr ? nullptr : &(*share->cached.*kind)});
    }
    return SpreadStages(std::move(parts), direct);
  };
  layer.spread = std::make_unique<SpreadLayer>(SpreadLayer{stages(&CachedLayer::stages)});
  if (std::ranges::all_of(shares, [](const ModelLayer* share) { return share->routed.cached; }))
    layer.spread->cpu_only.emplace(stages(&CachedLayer::cpu_only));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<ModelLayer>> AdoptLayer(const Checkpoint& checkpoint,
                                                     const StoredLayer& stored, HeldLayer held,
                                                     const std::function<bool()>& cancelled) {
  Converter converter;
  EXPERTD_ASSIGN_OR_RETURN(const ops::Layer on_host,
                           ReadLayer(checkpoint, stored, held.experts, held.cached, converter));
  if (held.memory.bytes() < LayerBytes(on_host, /*exported=*/true)) return std::nullopt;
  EXPERTD_ASSIGN_OR_RETURN(ModelLayer layer,
                           PlaceLayer(on_host, *held.device, std::move(held.memory)));
  EXPERTD_ASSIGN_OR_RETURN(bool same, HasTensors(layer, on_host));
  checkpoint.Evict(stored);
  const layer::LayerMemory parts = layer::LayOutLayer(layer.view, layer.memory.data());
  if (same && layer.shared) {
    EXPERTD_ASSIGN_OR_RETURN(
        same, HasImages(*layer.shared, parts.shared, checkpoint, stored.shared, cancelled));
  }
  if (same && !held.cached) {
    EXPERTD_ASSIGN_OR_RETURN(same, HasImages(layer.routed.weights, parts.routed, checkpoint,
                                             Checkpoint::Routed(stored, held.experts), cancelled));
  }
  if (!same) return std::nullopt;
  return std::optional(std::move(layer));
}

}  // namespace expertd::service
