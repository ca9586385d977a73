#include "service/models/planner.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/models/model_layer.h"
#include "service/placement/placement.h"

namespace expertd::service {
namespace {

// Layers differ only in their experts' formats.
std::string KindOf(const StoredLayer& layer) {
  return absl::StrCat(EncodingText(layer.routed.front().up.encoding), ";",
                      layer.shared.empty() ? "" : EncodingText(layer.shared.front().up.encoding),
                      ";", layer.router.dtype);
}

class Planner {
 public:
  Planner(const Checkpoint& checkpoint, absl::Span<Device* const> devices,
          const ModelOptions& options)
      : checkpoint_(checkpoint), devices_(devices), options_(options) {
    for (const auto& [number, stored] : checkpoint.layers()) layers_.push_back(number);
  }

  absl::StatusOr<Layout> Plan() && {
    EXPERTD_RETURN_IF_ERROR(FindSites());
    EXPERTD_ASSIGN_OR_RETURN(placement_, PlaceLayers(layers_, sites_, options_.pins));
    const size_t host = std::ranges::find_if(devices_, &Device::is_host) - devices_.begin();
    const size_t gpu =
        std::ranges::find_if(devices_, [](auto* d) { return StreamingSlots::Suits(*d); }) -
        devices_.begin();
    if (options_.stream && std::max(host, gpu) < devices_.size() &&
        placement_.used[host].weights > 0) {
      absl::Status status = PlanStreaming(host, gpu);
      if (!status.ok() && !absl::IsResourceExhausted(status) && !absl::IsUnimplemented(status))
        return status;
      if (!status.ok()) layout_.why_not_streamed = std::string(status.message());
    }
    for (const auto& [layer, site] : placement_.site_of) layout_.homes[layer] = devices_[site];
    for (size_t i = 0; i < sites_.size(); ++i) {
      Reserve(i, layout_.slots != nullptr && i == gpu);
    }
    return std::move(layout_);
  }

 private:
  std::optional<uint64_t> BudgetOf(const Device& device) const {
    auto budget = options_.budgets.find(device.name());
    if (budget == options_.budgets.end() && !device.is_host()) budget = options_.budgets.find("");
    return budget == options_.budgets.end() ? std::nullopt : std::optional(budget->second);
  }

  void Reserve(size_t site, bool streaming) {
    Device* const device = devices_[site];
    const Cost& used = placement_.used[site];
    const std::optional<uint64_t> budget = BudgetOf(*device);
    const auto limit = [&](uint64_t bytes) { return budget ? bytes : UINT64_MAX; };
    const uint64_t unstreamed = budget.value_or(sites_[site].bytes) - used.weights;
    uint64_t own = unstreamed - set_aside_[site];
    if (streaming) {
      // Two workspaces share what is left.
      const uint64_t share = (own - used.workspace) / (used.weights > 0 ? 2 : 1);
      own -= share;
      layout_.reservations.push_back(
          {device, true, streaming_workspace_, limit(streaming_workspace_ + share)});
    }
    layout_.reservations.push_back({device, false, used.workspace, limit(own), limit(unstreamed)});
  }

  absl::Status FindSites() {
    for (const auto& [name, bytes] : options_.budgets) {
      if (name.empty() || std::ranges::count(devices_, name, &Device::name) > 0) continue;
      return absl::InvalidArgumentError(absl::StrCat(
          "--budget_mib names \"", absl::CHexEscape(name), "\", which is not in --devices"));
    }
    if (options_.budgets.contains("") && std::ranges::all_of(devices_, &Device::is_host)) {
      return absl::InvalidArgumentError(
          "--budget_mib has a budget for GPUs, but there is none; write cpu=N for host memory");
    }
    for (Device* const device : devices_) {
      EXPERTD_ASSIGN_OR_RETURN(const uint64_t free, device->FreeBytes());
      const uint64_t bytes = std::min(free, BudgetOf(*device).value_or(free));
      sites_.push_back({.name = device->name(),
                        .bytes = bytes,
                        .budgeted = bytes < free,
                        .open = options_.spill || !device->is_host() || devices_.size() == 1,
                        .cost = std::bind_front(&Planner::CostOf, this, std::ref(*device), bytes)});
    }
    set_aside_.resize(sites_.size());
    return absl::OkStatus();
  }

  absl::StatusOr<Cost> CostOf(Device& device, uint64_t room, int64_t number) {
    const StoredLayer& stored = checkpoint_.layers().at(number);
    const uint64_t unpadded = checkpoint_.LayerBytes(stored);
    if (unpadded > room) return Cost{unpadded};
    const std::pair key(&device, KindOf(stored));
    if (const auto known = costs_.find(key); known != costs_.end()) return known->second;
    const absl::StatusOr<ModelLayer> trial = CreateLayer(checkpoint_, stored, device);
    if (absl::IsResourceExhausted(trial.status())) return costs_[key] = {room + 1};
    EXPERTD_RETURN_IF_ERROR(trial.status());
    EXPERTD_ASSIGN_OR_RETURN(
        const uint64_t workspace,
        WorkspaceBytes(trial->view, kResident, device, options_.reserve_tokens));
    return costs_[key] = {device.Footprint(trial->routed.weights.bytes()) +
                              device.Footprint(trial->shared_bytes()) +
                              device.Footprint(trial->tensors.bytes()),
                          device.Footprint(workspace)};
  }

  // Makes room on the GPU, which may push more layers to the host. A failure changes nothing.
  absl::Status PlanStreaming(size_t host, size_t gpu) {
    Device& device = *devices_[gpu];
    EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<StreamingSlots> slots, StreamingSlots::Create(device));
    struct Kind {
      uint64_t on_gpu, on_host;
    };
    std::map<std::string, Kind> kinds;
    uint64_t routers = 0, workspace = 0;
    for (const auto& [number, stored] : checkpoint_.layers()) {
      const auto [kind, fresh] = kinds.try_emplace(KindOf(stored));
      if (fresh) {
        EXPERTD_ASSIGN_OR_RETURN(const ModelLayer on_host,
                                 CreateLayer(checkpoint_, stored, *devices_[host]));
        EXPERTD_ASSIGN_OR_RETURN(const std::unique_ptr<StreamedLayer> trial,
                                 CreateStreamedLayer(checkpoint_, stored, on_host, *slots));
        EXPERTD_ASSIGN_OR_RETURN(
            const uint64_t bytes,
            WorkspaceBytes(trial->view, trial->policy, device, options_.reserve_tokens));
        workspace = std::max(workspace, device.Footprint(bytes));
        kind->second = {device.Footprint(trial->tensors.bytes()), trial->policy.host_bytes()};
      }
      routers += kind->second.on_gpu;
    }
    const uint64_t on_gpu = slots->device_bytes() + routers + workspace;
    if (on_gpu > sites_[gpu].bytes) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "that takes ", on_gpu, " bytes of ", device.name(), ", which has ", sites_[gpu].bytes));
    }
    std::vector<Site> sites = sites_;
    sites[gpu].bytes -= on_gpu;
    EXPERTD_ASSIGN_OR_RETURN(Placement placement, PlaceLayers(layers_, sites, options_.pins));

    // Pinned memory cannot be reclaimed, so without a budget some is left to others.
    const uint64_t left =
        sites[host].bytes - placement.used[host].weights - placement.used[host].workspace;
    const uint64_t room = sites[host].budgeted ? left : left / 4 * 3;
    uint64_t wanted = 0;
    for (const auto& [number, site] : placement.site_of) {
      if (site != host) continue;
      wanted += kinds[KindOf(checkpoint_.layers().at(number))].on_host;
      if (wanted > room) continue;
      layout_.streamed.insert(number);
      set_aside_[host] = wanted;
    }
    if (wanted > room) {
      layout_.why_not_streamed = absl::StrCat("their second copy takes ", wanted,
                                              " bytes of host memory, which can spare ", room);
    }
    if (layout_.streamed.empty()) return absl::OkStatus();
    placement_ = std::move(placement);
    set_aside_[gpu] = on_gpu;
    layout_.slots = std::move(slots);
    streaming_workspace_ = workspace;
    return absl::OkStatus();
  }

  const Checkpoint& checkpoint_;
  const absl::Span<Device* const> devices_;
  const ModelOptions& options_;
  std::vector<int64_t> layers_;
  std::vector<Site> sites_;          // One for each device.
  std::vector<uint64_t> set_aside_;  // Of each, for streaming.
  std::map<std::pair<Device*, std::string>, Cost> costs_;
  uint64_t streaming_workspace_ = 0;
  Placement placement_;
  Layout layout_;
};

}  // namespace

absl::StatusOr<Layout> PlanLayout(const Checkpoint& checkpoint, absl::Span<Device* const> devices,
                                  const ModelOptions& options) {
  return Planner(checkpoint, devices, options).Plan();
}

}  // namespace expertd::service
