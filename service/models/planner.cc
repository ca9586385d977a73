#include "service/models/planner.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/size_text.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/models/mappable_layer.h"
#include "service/placement/placement.h"

namespace expertd::service {
namespace {

// A model's layers differ in size only by their formats, and by a table of token ids.
std::string KindOf(const StoredLayer& layer) {
  return absl::StrCat(EncodingText(layer.routed.front().served), ";",
                      layer.shared.empty() ? "" : EncodingText(layer.shared.front().served), ";",
                      layer.router.values.dtype, ";", layer.token_table.dtype);
}

class Planner {
 public:
  Planner(absl::Span<const Candidate> models, absl::Span<Device* const> devices,
          const ModelOptions& options, Claims loaded)
      : models_(models),
        devices_(devices),
        options_(options),
        loaded_(std::move(loaded)),
        host_(std::ranges::find_if(devices, &Device::is_host) - devices.begin()),
        gpu_(std::ranges::find_if(devices, [](auto* d) { return StreamingSlots::Suits(*d); }) -
             devices.begin()),
        layouts_(models.size()) {
    for (size_t model = 0; model < models.size(); ++model) {
      for (const auto& [number, stored] : models[model].checkpoint->layers()) {
        numbers_.push_back(number);
        layers_.push_back({model, &stored, KindOf(stored)});
      }
    }
  }

  absl::StatusOr<std::vector<Layout>> Plan() && {
    EXPERTD_RETURN_IF_ERROR(FindSites());
    EXPERTD_ASSIGN_OR_RETURN(placement_, PlaceLayers(numbers_, sites_, options_.pins));
    if (options_.stream && std::max(host_, gpu_) < devices_.size())
      EXPERTD_RETURN_IF_ERROR(PlanStreaming());
    for (const auto& [index, site] : placement_.site_of) {
      EXPERTD_ASSIGN_OR_RETURN(const Cost cost, sites_[site].cost(index));
      Layout& layout = layouts_[layers_[index].model];
      layout.homes[numbers_[index]] = devices_[site];
      Claim& claim = layout.resident[devices_[site]];
      claim = claim + Claim{cost.weights, cost.workspace};
    }
    return std::move(layouts_);
  }

 private:
  struct Layer {
    size_t model;
    const StoredLayer* stored;
    std::string kind;
    uint64_t copy_bytes = 0;  // Of host memory, if it is streamed.
  };

  absl::Status FindSites() {
    for (Device* const device : devices_) {
      const Claim& loaded = loaded_[device];
      EXPERTD_ASSIGN_OR_RETURN(uint64_t free, device->FreeBytes());
      // New layers share the workspace that is there. The host's takes memory only once it is used.
      if (!device->is_host()) free += loaded.workspace;
      std::set<size_t> held;
      for (size_t index = 0; index < layers_.size(); ++index) {
        if (const uint64_t kept = HeldBytes(index, *device); kept > 0) {
          held.insert(index);
          free += kept;
        }
      }
      uint64_t bytes = free;
      if (const std::optional<uint64_t> budget = BudgetOf(options_.budgets, *device)) {
        const uint64_t taken = std::min(*budget, loaded.weights + loaded.streaming_workspace);
        bytes = std::min(free, *budget - taken);
      }
      sites_.push_back({.name = device->name(),
                        .bytes = bytes,
                        .budgeted = bytes < free,
                        .open = options_.spill || !device->is_host() || devices_.size() == 1,
                        .loaded = {loaded.weights, loaded.workspace},
                        .held = std::move(held),
                        .cost = std::bind_front(&Planner::CostOf, this, std::ref(*device), bytes)});
    }
    return absl::OkStatus();
  }

  // What a frontend keeps of the layer on `device`. 0 also if the layer is pinned elsewhere.
  uint64_t HeldBytes(size_t index, const Device& device) const {
    const int64_t number = numbers_[index];
    const std::map<int64_t, ModelLayer>& held = *models_[layers_[index].model].adopted;
    const auto layer = held.find(number);
    const bool pinned_away = std::ranges::any_of(options_.pins, [&](const Pin& pin) {
      return number >= pin.first && number <= pin.last && pin.device != device.name();
    });
    if (layer == held.end() || &layer->second.device() != &device || pinned_away) return 0;
    return layer->second.memory.bytes();
  }

  absl::StatusOr<Cost> CostOf(Device& device, uint64_t room, size_t index) {
    const Layer& layer = layers_[index];
    const Checkpoint& checkpoint = *models_[layer.model].checkpoint;
    const uint64_t unpadded = checkpoint.LayerBytes(*layer.stored);
    if (unpadded > room) return Cost{unpadded};
    const std::tuple key(&device, layer.model, layer.kind);
    if (const auto known = costs_.find(key); known != costs_.end()) return known->second;
    if (options_.mappable && device.shares()) {
      EXPERTD_ASSIGN_OR_RETURN(const Cost cost, MappableCost(checkpoint, *layer.stored, device,
                                                             options_.reserve_tokens));
      return costs_[key] = cost;
    }
    const absl::StatusOr<ModelLayer> trial = CreateLayer(checkpoint, *layer.stored, device);
    if (absl::IsResourceExhausted(trial.status())) return costs_[key] = {room + 1};
    EXPERTD_RETURN_IF_ERROR(trial.status());
    EXPERTD_ASSIGN_OR_RETURN(
        const uint64_t workspace,
        WorkspaceBytes(trial->view, kResident, device, options_.reserve_tokens));
    return costs_[key] = {device.Footprint(trial->routed.weights.bytes()) +
                              device.Footprint(trial->shared_bytes()) +
                              device.Footprint(trial->memory.bytes()),
                          device.Footprint(workspace)};
  }

  // The indices of the model's layers that lie in host memory.
  std::vector<size_t> HostLayers(size_t model) const {
    std::vector<size_t> indices;
    for (const auto& [index, site] : placement_.site_of) {
      if (site == host_ && layers_[index].model == model) indices.push_back(index);
    }
    return indices;
  }

  absl::Status PlanStreaming() {
    const Placement unstreamed = placement_;
    // From the last model, as the room that it needs may push an earlier one's layers to the host.
    for (size_t model = layouts_.size(); model-- > 0;) {
      if (HostLayers(model).empty()) continue;
      absl::Status status = MakeRoomOnGpu(model);
      if (status.ok()) continue;
      if (!absl::IsResourceExhausted(status) && !absl::IsUnimplemented(status)) return status;
      layouts_[model].why_not_streamed = std::string(status.message());
    }
    // Pinned memory cannot be reclaimed, so without a budget some is left to others.
    const Cost& used = placement_.used[host_];
    const uint64_t left =
        sites_[host_].bytes - std::min(sites_[host_].bytes, used.weights + used.workspace);
    uint64_t room = sites_[host_].budgeted ? left : left / 4 * 3;
    for (size_t model = 0; model < layouts_.size(); ++model) {
      if (layouts_[model].slots != nullptr) room -= ChooseStreamedLayers(model, room);
    }
    if (std::ranges::all_of(layouts_, [](const Layout& each) { return each.streamed.empty(); }))
      placement_ = unstreamed;
    return absl::OkStatus();
  }

  // What streaming the model through `slots` takes of the GPU. It also sets each `copy_bytes`.
  absl::StatusOr<Claim> StreamingCost(size_t model, StreamingSlots& slots) {
    const Checkpoint& checkpoint = *models_[model].checkpoint;
    Device& gpu = slots.device();
    struct Bytes {
      uint64_t on_gpu, on_host;
    };
    std::map<std::string, Bytes> kinds;
    Claim claim;
    for (Layer& layer : layers_) {
      if (layer.model != model) continue;
      const auto [kind, fresh] = kinds.try_emplace(layer.kind);
      if (fresh) {
        EXPERTD_ASSIGN_OR_RETURN(const ModelLayer on_host,
                                 CreateLayer(checkpoint, *layer.stored, *devices_[host_]));
        EXPERTD_ASSIGN_OR_RETURN(const std::unique_ptr<StreamedLayer> trial,
                                 CreateStreamedLayer(checkpoint, *layer.stored, on_host, slots));
        EXPERTD_ASSIGN_OR_RETURN(
            const uint64_t bytes,
            WorkspaceBytes(trial->view, trial->policy, gpu, options_.reserve_tokens));
        claim = claim + Claim{.streaming_workspace = gpu.Footprint(bytes)};
        kind->second = {gpu.Footprint(trial->tensors.bytes()), trial->policy.host_bytes()};
      }
      claim.weights += kind->second.on_gpu;
      layer.copy_bytes = kind->second.on_host;
    }
    claim.weights += slots.device_bytes();
    return claim;
  }

  // This may push more layers to the host. A failure changes nothing.
  absl::Status MakeRoomOnGpu(size_t model) {
    Device* const gpu = devices_[gpu_];
    EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<StreamingSlots> slots, StreamingSlots::Create(*gpu));
    EXPERTD_ASSIGN_OR_RETURN(const Claim claim, StreamingCost(model, *slots));
    uint64_t& shared_workspace = loaded_[gpu].streaming_workspace;
    const uint64_t workspace = std::max(shared_workspace, claim.streaming_workspace);
    const uint64_t needed = claim.weights + workspace - shared_workspace;
    std::vector<Site> sites = sites_;
    const uint64_t room =
        sites[gpu_].bytes - std::min(sites[gpu_].bytes, sites[gpu_].loaded.workspace);
    if (needed > room) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "that takes ", SizeText(needed), " of ", gpu->name(), ", which has ", SizeText(room)));
    }
    sites[gpu_].bytes -= needed;
    EXPERTD_ASSIGN_OR_RETURN(placement_, PlaceLayers(numbers_, sites, options_.pins));
    sites_ = std::move(sites);
    shared_workspace = workspace;
    layouts_[model].slots = std::move(slots);
    layouts_[model].streaming[gpu] = claim;
    return absl::OkStatus();
  }

  // As many as have their second copies within `room`. Returns the bytes of those copies.
  uint64_t ChooseStreamedLayers(size_t model, uint64_t room) {
    Layout& layout = layouts_[model];
    uint64_t wanted = 0, taken = 0;
    for (const size_t index : HostLayers(model)) {
      wanted += layers_[index].copy_bytes;
      if (wanted > room) continue;
      layout.streamed.insert(numbers_[index]);
      taken = wanted;
    }
    if (wanted > room) {
      layout.why_not_streamed = absl::StrCat("their second copy takes ", SizeText(wanted),
                                             " of host memory, which can spare ", SizeText(room));
    }
    layout.streaming[devices_[host_]].weights = taken;
    if (layout.streamed.empty()) {
      layout.streaming.clear();
      layout.slots.reset();
    }
    return taken;
  }

  const absl::Span<const Candidate> models_;
  const absl::Span<Device* const> devices_;
  const ModelOptions& options_;
  Claims loaded_;
  const size_t host_, gpu_;  // Indices in `devices_`, or its size if it has none. The GPU streams.
  std::vector<Layer> layers_;     // Of all the checkpoints.
  std::vector<int64_t> numbers_;  // Of those layers, in their checkpoints.
  std::vector<Site> sites_;       // One for each device.
  std::map<std::tuple<Device*, size_t, std::string>, Cost> costs_;  // By model and kind of layer.
  Placement placement_;
  std::vector<Layout> layouts_;
};

}  // namespace

void Layout::AddClaimsTo(Claims& all) const {
  for (const Claims* claims : {&resident, &streaming}) {
    for (const auto& [device, claim] : *claims) all[device] = all[device] + claim;
  }
}

absl::StatusOr<std::vector<Layout>> PlanLayouts(absl::Span<const Candidate> models,
                                                absl::Span<Device* const> devices,
                                                const ModelOptions& options, Claims loaded) {
  return Planner(models, devices, options, std::move(loaded)).Plan();
}

}  // namespace expertd::service
