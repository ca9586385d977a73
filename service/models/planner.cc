#include "service/models/planner.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/abi/base/image.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/models/gpu_layer.h"
#include "service/placement/cache_placement.h"

namespace expertd::service {
namespace {

// A model's layers differ in size only by their formats, and by a table of token ids.
std::string KindOf(const StoredLayer& layer) {
  return absl::StrCat(EncodingText(layer.routed.front().served), ";",
                      layer.shared.empty() ? "" : EncodingText(layer.shared.front().served), ";",
                      layer.router.values.dtype, ";", layer.token_table.dtype);
}

// A cache runs all its layers by one spec, and some models vary even the activation by layer.
std::string KindOf(const ExpertdExpertsSpec& spec) {
  const auto [kind, limit, alpha, beta, lambda] = spec.activation;
  return absl::StrFormat("%d %d %d %d %d %d, %d %dx%d %d %d, %d %a %a %a %a", spec.experts,
                         spec.hidden, spec.intermediate, spec.dtype, spec.gated, spec.biased,
                         spec.format, spec.group_rows, spec.group_columns, spec.zero_points,
                         spec.act_order, kind, limit, alpha, beta, lambda);
}

class Planner {
 public:
  Planner(absl::Span<const Candidate> models, absl::Span<Device* const> devices,
          const ModelOptions& options, Claims loaded)
      : models_(models), devices_(devices), options_(options), loaded_(std::move(loaded)) {
    std::map<std::pair<size_t, std::string>, size_t> kinds;
    for (size_t model = 0; model < models.size(); ++model) {
      const Checkpoint& checkpoint = *models[model].checkpoint;
      for (const auto& [number, stored] : checkpoint.layers()) {
        numbers_.push_back(number);
        model_of_.push_back(model);
        const auto kind = [&](std::string text) {
          return kinds.try_emplace({model, std::move(text)}, kinds.size()).first->second;
        };
        const ExpertdExpertsSpec routed = checkpoint.Spec(checkpoint.Routed(stored));
        layers_.push_back({&stored, kind(KindOf(stored)), kind(KindOf(routed))});
      }
    }
  }

  absl::StatusOr<std::vector<Layout>> Plan() && {
    EXPERTD_RETURN_IF_ERROR(FindSites());
    EXPERTD_ASSIGN_OR_RETURN(const CachePlacement placement,
                             PlaceWithCache(numbers_, sites_, options_.pins, cache_));
    std::vector<Layout> layouts(models_.size());
    std::map<size_t, size_t> places;  // Of each cache, among those of its layout.
    for (const auto& [index, site] : placement.site_of) {
      Layout& layout = layouts[model_of_[index]];
      Device* const device = layout.homes[numbers_[index]] = devices_[site];
      const auto claim = [&](const Device* on, Cost cost) {
        layout.claims[on] = layout.claims[on] + Claim{cost.weights, cost.workspace};
      };
      if (!cache_ || !placement.cache_of.contains(index)) {
        EXPERTD_ASSIGN_OR_RETURN(const Cost cost, sites_[site].cost(index));
        claim(device, cost);
        continue;
      }
      EXPERTD_ASSIGN_OR_RETURN(const CachedCost cost, cache_->cost(index));
      claim(device, cost.on_gpu);
      claim(devices_[cache_->host], {cost.experts * cost.image_bytes});
      const auto [place, fresh] = places.try_emplace(cost.cache, layout.caches.size());
      if (fresh) {
        const int64_t slots = placement.slots.at(cost.cache);
        layout.caches.push_back({.gpu = device, .slots = slots});
        claim(device, {device->Footprint(slots * cost.image_bytes)});
      }
      layout.caches[place->second].layers.push_back(numbers_[index]);
    }
    return layouts;
  }

 private:
  struct Layer {
    const StoredLayer* stored;
    // Numbers that it shares with those of its model's layers that have the same size, and with
    // those whose routed experts have the same spec.
    size_t kind, routed_kind;
  };

  const Checkpoint& CheckpointOf(size_t index) const {
    return *models_[model_of_[index]].checkpoint;
  }

  absl::Status FindSites() {
    const size_t host = std::ranges::find_if(devices_, &Device::is_host) - devices_.begin();
    for (Device* const device : devices_) {
      const Claim& loaded = loaded_[device];
      EXPERTD_ASSIGN_OR_RETURN(uint64_t free, device->FreeBytes());
      // New layers share the workspace that is there. The host's takes memory only once it is used.
      if (!device->is_host()) free += loaded.workspace;
      std::set<size_t> held;
      for (size_t index = 0; index < layers_.size(); ++index) {
        if (const ModelLayer* const kept = Held(index, *device)) {
          if (!kept->routed.cached) held.insert(index);
          free += kept->memory.bytes();
        }
      }
      const std::optional<uint64_t> budget = BudgetOf(options_.budgets, *device);
      if (budget && options_.budgets_are_free) free = UINT64_MAX;
      const uint64_t bytes =
          budget ? std::min(free, *budget - std::min(*budget, loaded.weights)) : free;
      if (!cache_ && options_.cache_cpu && !device->is_host() && host < devices_.size()) {
        cache_ = {
            .gpu = sites_.size(),
            .host = host,
            .wanted_bytes = bytes < free ? bytes : CacheRoom(*device, free, budget.has_value()),
            .model_of = model_of_,
            .cost = std::bind_front(&Planner::CachedCostOf, this, std::ref(*device))};
      }
      sites_.push_back({.name = device->name(),
                        .bytes = bytes,
                        .budgeted = bytes < free,
                        .loaded = {loaded.weights, loaded.workspace},
                        .held = std::move(held),
                        .cost = std::bind_front(&Planner::CostOf, this, std::ref(*device), bytes)});
    }
    return absl::OkStatus();
  }

  // What a GPU with a cache takes of its free memory. Frontends that are running already, as after
  // a restart, have their room.
  uint64_t CacheRoom(const Device& gpu, uint64_t free, bool has_budget) {
    const uint64_t card = gpu.info().total_bytes;
    uint64_t dense = 0;
    for (const Candidate& model : models_) dense = std::max(dense, model.checkpoint->dense_bytes());
    const uint64_t others = card - std::min(card, free + loaded_[&gpu].weights);
    const uint64_t room = has_budget ? 0 : FrontendRoom(card, dense);
    // vLLM fills a card to 92%, and counts on the rest staying free.
    const uint64_t left = std::max(room - std::min(room, others), has_budget ? 0 : card / 12);
    return free - std::min(free, left);
  }

  // What a frontend keeps of the layer on `device`. Null also if the layer is pinned elsewhere.
  const ModelLayer* Held(size_t index, const Device& device) const {
    const int64_t number = numbers_[index];
    const std::map<int64_t, ModelLayer>& held = *models_[model_of_[index]].adopted;
    const auto layer = held.find(number);
    const bool pinned_away = std::ranges::any_of(options_.pins, [&](const Pin& pin) {
      return number >= pin.first && number <= pin.last && pin.device != device.name();
    });
    if (layer == held.end() || &layer->second.device() != &device || pinned_away) return nullptr;
    return &layer->second;
  }

  absl::StatusOr<Cost> CostOnGpu(Device& gpu, size_t index, bool cached) {
    const std::tuple key(&gpu, layers_[index].kind, cached);
    if (const auto known = costs_.find(key); known != costs_.end()) return known->second;
    EXPERTD_ASSIGN_OR_RETURN(
        const Cost cost,
        GpuLayerCost(CheckpointOf(index), *layers_[index].stored, gpu,
                     {options_.mappable && gpu.shares(), cached}, options_.reserve_tokens));
    return costs_[key] = cost;
  }

  absl::StatusOr<CachedCost> CachedCostOf(Device& gpu, size_t index) {
    const Checkpoint& checkpoint = CheckpointOf(index);
    const ExpertdExpertsSpec spec = checkpoint.Spec(checkpoint.Routed(*layers_[index].stored));
    EXPERTD_ASSIGN_OR_RETURN(const Cost on_gpu, CostOnGpu(gpu, index, /*cached=*/true));
    return CachedCost{on_gpu, ImageBytes(spec), spec.experts, layers_[index].routed_kind};
  }

  absl::StatusOr<Cost> CostOf(Device& device, uint64_t room, size_t index) {
    const Checkpoint& checkpoint = CheckpointOf(index);
    const StoredLayer& stored = *layers_[index].stored;
    const uint64_t unpadded = checkpoint.LayerBytes(stored);
    if (unpadded > room) return Cost{unpadded};
    if (!device.is_host()) return CostOnGpu(device, index, /*cached=*/false);
    const std::tuple key(&device, layers_[index].kind, false);
    if (const auto known = costs_.find(key); known != costs_.end()) return known->second;
    const absl::StatusOr<ModelLayer> trial = CreateHostLayer(checkpoint, stored, device);
    if (absl::IsResourceExhausted(trial.status()))
      return costs_[key] = {options_.budgets_are_free ? unpadded : room + 1};
    EXPERTD_RETURN_IF_ERROR(trial.status());
    EXPERTD_ASSIGN_OR_RETURN(
        const uint64_t workspace,
        WorkspaceBytes(trial->view, kResident, device, options_.reserve_tokens));
    return costs_[key] = {trial->bytes(), workspace};
  }

  const absl::Span<const Candidate> models_;
  const absl::Span<Device* const> devices_;
  const ModelOptions& options_;
  Claims loaded_;
  std::vector<Layer> layers_;       // Of all the checkpoints.
  std::vector<int64_t> numbers_;    // Of those layers, in their checkpoints.
  std::vector<size_t> model_of_;    // Likewise.
  std::vector<Site> sites_;         // One for each device.
  std::optional<CacheSite> cache_;  // The first GPU's, if there is host memory to cache.
  std::map<std::tuple<Device*, size_t, bool>, Cost> costs_;  // By kind, and whether it is cached.
};

}  // namespace

absl::StatusOr<std::vector<Layout>> PlanLayouts(absl::Span<const Candidate> models,
                                                absl::Span<Device* const> devices,
                                                const ModelOptions& options, Claims loaded) {
  return Planner(models, devices, options, std::move(loaded)).Plan();
}

}  // namespace expertd::service
