#include "service/models/planner.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/size_text.h"
#include "service/base/status.h"
#include "service/models/gpu_shares.h"
#include "service/models/layer_costs.h"
#include "service/placement/cache_placement.h"

namespace expertd::service {
namespace {

using Layouts = std::vector<Layout>;

void AddClaim(Layout& layout, const Device* device, const Claim& claim) {
  layout.claims[device] = layout.claims[device] + claim;
}

class Planner {
 public:
  Planner(absl::Span<const Candidate> models, absl::Span<Device* const> devices,
          const ModelOptions& options, Claims loaded)
      : models_(models), devices_(devices), options_(options), loaded_(std::move(loaded)) {
    for (const Candidate& model : models) checkpoints_.push_back(model.checkpoint);
    for (Device* const device : devices) {
      if (device->is_host()) {
        host_ = device;
      } else {
        gpus_.push_back(device);
      }
    }
  }

  absl::StatusOr<Layouts> Plan() && {
    if (!options_.ranks.empty()) {
      EXPERTD_ASSIGN_OR_RETURN(const Assignment ranks,
                               AssignToRanks(checkpoints_, devices_, options_));
      // Ranks call their own shares, so nothing is reserved for calls on all of them.
      return PlaceAssigned(ranks, Layouts(models_.size()));
    }
    const auto joins = [&](const Device* gpu) { return gpu->CanJoin(*gpus_.front()); };
    if (gpus_.size() > 1 && options_.pins.empty() && std::ranges::all_of(gpus_, joins)) {
      absl::StatusOr<Layouts> spread = PlaceByRoom();
      const absl::Status& status = spread.status();
      if (!absl::IsResourceExhausted(status) && !absl::IsUnimplemented(status)) return spread;
    }
    std::vector<LayerShare> whole;
    for (size_t model = 0; model < models_.size(); ++model) {
      const Checkpoint& checkpoint = *checkpoints_[model];
      for (const auto& [number, stored] : checkpoint.layers())
        whole.push_back({model, &checkpoint, number, checkpoint.held()});
    }
    Layouts layouts(models_.size());
    EXPERTD_RETURN_IF_ERROR(Place(whole, devices_, {}, layouts));
    return layouts;
  }

 private:
  // What a device has for these models.
  struct Room {
    uint64_t bytes;
    bool budgeted;
    uint64_t cache_bytes;  // What a GPU takes of those if it has a cache.
  };
  using Withheld = std::map<const Device*, uint64_t>;  // Bytes of each room, for other uses.

  bool can_cache() const { return host_ != nullptr && options_.cache_cpu; }

  // `held` bytes of the models' lie on the device already.
  absl::StatusOr<Room> RoomOf(Device& device, uint64_t held) {
    const Claim& loaded = loaded_[&device];
    EXPERTD_ASSIGN_OR_RETURN(uint64_t free, device.FreeBytes());
    // New layers share the workspace that is there. The host's takes memory only once it is used.
    free += held + (device.is_host() ? 0 : loaded.workspace);
    const std::optional<uint64_t> budget = BudgetOf(options_.budgets, device);
    if (budget && options_.budgets_are_free) free = UINT64_MAX;
    const uint64_t bytes =
        budget ? std::min(free, *budget - std::min(*budget, loaded.weights)) : free;
    return Room{bytes, bytes < free,
                bytes < free ? bytes : CacheRoom(device, free, budget.has_value())};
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

  // What a frontend keeps of the share on `device`. Null also if the layer is pinned elsewhere.
  const ModelLayer* Held(const LayerShare& share, const Device& device) const {
    const bool pinned_away = std::ranges::any_of(options_.pins, [&](const Pin& pin) {
      return share.number >= pin.first && share.number <= pin.last && pin.device != device.name();
    });
    auto [held, end] = models_[share.model].adopted->equal_range(share.number);
    for (; held != end && !pinned_away; ++held) {
      if (&held->second.device() == &device && held->second.range() == share.experts)
        return &held->second;
    }
    return nullptr;
  }

  absl::StatusOr<Layouts> PlaceByRoom() {
    std::vector<GpuRoom> rooms;
    for (Device* const gpu : gpus_) {
      uint64_t held = 0;
      for (const Candidate& model : models_) {
        for (const auto& [number, layer] : *model.adopted)
          held += &layer.device() == gpu ? layer.memory.bytes() : 0;
      }
      EXPERTD_ASSIGN_OR_RETURN(const Room room, RoomOf(*gpu, held));
      rooms.push_back({gpu, room.bytes, can_cache() ? room.cache_bytes : 0});
    }
    EXPERTD_ASSIGN_OR_RETURN(
        const Assignment assignment,
        AssignByRoom(checkpoints_, rooms, devices_.front() != host_, options_, costs_));
    if (assignment.empty()) return absl::ResourceExhaustedError("no two GPUs have room for shares");
    Layouts layouts(models_.size());
    EXPERTD_RETURN_IF_ERROR(ClaimPeerWorkspaces(assignment, layouts));
    return PlaceAssigned(assignment, std::move(layouts));
  }

  // Each device holds or caches the shares that it has been assigned, beside what `layouts` claim.
  absl::StatusOr<Layouts> PlaceAssigned(const Assignment& assignment, Layouts layouts) {
    const auto claimed = [&](const Device* device) {
      uint64_t bytes = 0;
      for (const Layout& layout : layouts)
        bytes += layout.claims.contains(device) ? layout.claims.at(device).weights : 0;
      return bytes;
    };
    const auto bytes_of = [](const LayerShare& share) {
      return share.checkpoint->LayerBytes(share.stored(), share.experts);
    };
    double unplaced = 0;
    for (const AssignedShare& each : assignment) unplaced += bytes_of(each.share);
    for (Device* const device : devices_) {
      std::vector<LayerShare> shares;
      double own = 0;
      for (const AssignedShare& each : assignment) {
        if (each.device == device) own += bytes_of(shares.emplace_back(each.share));
      }
      if (shares.empty()) continue;
      std::vector<Device*> sites = {device};
      Withheld withheld = {{device, claimed(device)}};
      if (device != host_ && can_cache()) {
        sites.insert(devices_.front() == host_ ? sites.begin() : sites.end(), host_);
        // The GPUs that are yet to come are left their part of host memory.
        EXPERTD_ASSIGN_OR_RETURN(const Room host, RoomOf(*host_, 0));
        const uint64_t taken = std::min(host.bytes, claimed(host_));
        withheld[host_] = taken + (host.bytes - taken) * (1 - own / unplaced);
      }
      unplaced -= own;
      EXPERTD_RETURN_IF_ERROR(Place(shares, sites, withheld, layouts));
      EXPERTD_RETURN_IF_ERROR(CheckPlacedOn(*device, shares, layouts));
    }
    for (Layout& layout : layouts) {
      for (auto& [number, shares] : layout.shares)
        std::ranges::sort(shares, {}, [](const Layout::Share& each) { return each.experts.first; });
    }
    return layouts;
  }

  // A call on a spread layer needs no more of a peer than a call on that peer's share alone would.
  absl::Status ClaimPeerWorkspaces(const Assignment& assignment, Layouts& layouts) {
    Device* lead = nullptr;
    for (const auto& [share, gpu] : assignment) {
      if (share.experts.first == share.checkpoint->held().first) lead = gpu;
      if (gpu == lead) continue;
      EXPERTD_ASSIGN_OR_RETURN(const Cost resident, costs_.Resident(share, *gpu, UINT64_MAX));
      EXPERTD_ASSIGN_OR_RETURN(const CachedCost cached,
                               can_cache() ? costs_.Cached(share, *gpu) : CachedCost());
      Claims& claims = layouts[share.model].claims;
      uint64_t& reserved = claims[lead].on_peers[gpu];
      const uint64_t bytes = std::max({reserved, resident.workspace, cached.on_gpu.workspace});
      claims[gpu].weights += bytes - std::exchange(reserved, bytes);
    }
    return absl::OkStatus();
  }

  // A GPU that has no room for a cache leaves its shares to the CPU, which cannot take part in a
  // spread layer's call.
  absl::Status CheckPlacedOn(Device& device, absl::Span<const LayerShare> shares,
                             const Layouts& layouts) {
    for (const LayerShare& share : shares) {
      if (layouts[share.model].shares.at(share.number).back().device == &device) continue;
      EXPERTD_ASSIGN_OR_RETURN(const Room room, RoomOf(device, 0));
      return absl::ResourceExhaustedError(absl::StrCat(
          device.name(), " has ", SizeText(room.bytes), room.budgeted ? " (--budget_mib)" : " free",
          ", which is too little to hold or to cache its ", share.experts.count,
          " experts of each layer beside its workspace (--reserve_tokens)"));
    }
    return absl::OkStatus();
  }

  // Puts each share on one of `devices`, the first GPU of which may cache it.
  absl::Status Place(absl::Span<const LayerShare> shares, absl::Span<Device* const> devices,
                     Withheld withheld, Layouts& layouts) {
    std::vector<int64_t> numbers;
    std::vector<size_t> model_of;
    for (const LayerShare& share : shares) {
      numbers.push_back(share.number);
      model_of.push_back(share.model);
    }
    const size_t host = std::ranges::find(devices, host_) - devices.begin();
    std::vector<Site> sites;
    std::optional<CacheSite> cache;
    for (Device* const device : devices) {
      std::set<size_t> held;
      uint64_t held_bytes = 0;
      for (size_t index = 0; index < shares.size(); ++index) {
        if (const ModelLayer* const kept = Held(shares[index], *device)) {
          if (!kept->routed.cached) held.insert(index);
          held_bytes += kept->memory.bytes();
        }
      }
      EXPERTD_ASSIGN_OR_RETURN(const Room room, RoomOf(*device, held_bytes));
      const auto less = [&](uint64_t bytes) { return bytes - std::min(bytes, withheld[device]); };
      if (!cache && can_cache() && !device->is_host() && host < devices.size()) {
        cache = {.gpu = sites.size(),
                 .host = host,
                 .wanted_bytes = less(room.cache_bytes),
                 .model_of = model_of,
                 .cost = [=, this](size_t index) { return costs_.Cached(shares[index], *device); }};
      }
      sites.push_back({.name = device->name(),
                       .bytes = less(room.bytes),
                       .budgeted = room.budgeted,
                       .loaded = {loaded_[device].weights, loaded_[device].workspace},
                       .held = std::move(held),
                       .cost = [=, this, bytes = less(room.bytes)](size_t index) {
                         return costs_.Resident(shares[index], *device, bytes);
                       }});
    }

    EXPERTD_ASSIGN_OR_RETURN(const CachePlacement placement,
                             PlaceWithCache(numbers, sites, options_.pins, cache));
    std::map<size_t, size_t> places;  // Of each cache, among those of its layout.
    for (const auto& [index, site] : placement.site_of) {
      const LayerShare& share = shares[index];
      Layout& layout = layouts[share.model];
      Device* const device = devices[site];
      layout.shares[share.number].push_back({device, share.experts});
      if (!cache || !placement.cache_of.contains(index)) {
        EXPERTD_ASSIGN_OR_RETURN(const Cost cost, sites[site].cost(index));
        AddClaim(layout, device, {cost.weights, cost.workspace});
        continue;
      }
      EXPERTD_ASSIGN_OR_RETURN(const CachedCost cost, cache->cost(index));
      AddClaim(layout, device, {cost.on_gpu.weights, cost.on_gpu.workspace});
      AddClaim(layout, host_, {cost.experts * cost.image_bytes});
      const auto [place, fresh] = places.try_emplace(cost.cache, layout.caches.size());
      if (fresh) {
        const int64_t slots = placement.slots.at(cost.cache);
        layout.caches.push_back({.gpu = device, .experts = share.experts, .slots = slots});
        AddClaim(layout, device, {device->Footprint(slots * cost.image_bytes)});
      }
      layout.caches[place->second].layers.push_back(share.number);
    }
    return absl::OkStatus();
  }

  const absl::Span<const Candidate> models_;
  const absl::Span<Device* const> devices_;
  const ModelOptions& options_;
  Claims loaded_;
  LayerCosts costs_{options_};
  std::vector<const Checkpoint*> checkpoints_;  // Of the models.
  std::vector<Device*> gpus_;
  Device* host_ = nullptr;
};

}  // namespace

std::optional<size_t> Layout::CacheOf(int64_t layer, const Device& device) const {
  for (size_t i = 0; i < caches.size(); ++i) {
    if (caches[i].gpu == &device && std::ranges::binary_search(caches[i].layers, layer)) return i;
  }
  return std::nullopt;
}

absl::StatusOr<std::vector<Layout>> PlanLayouts(absl::Span<const Candidate> models,
                                                absl::Span<Device* const> devices,
                                                const ModelOptions& options, Claims loaded) {
  return Planner(models, devices, options, std::move(loaded)).Plan();
}

}  // namespace expertd::service
