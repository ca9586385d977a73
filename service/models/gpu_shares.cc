#include "service/models/gpu_shares.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/layer/cached_call.h"
#include "service/base/quoted.h"
#include "service/base/status.h"
#include "service/models/assumptions.h"
#include "service/placement/spread.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

// What one device has of each layer.
struct Holding {
  Device* device;
  ExpertRange experts;
};

absl::StatusOr<std::vector<Holding>> HoldingsOf(const RankGroup& group, int64_t experts,
                                                Shard shard, absl::Span<Device* const> devices) {
  const int64_t ranks = std::ssize(group.devices);
  if (shard.count * ranks > experts) {
    return absl::InvalidArgumentError(absl::StrCat("--ranks and --shard make ", shard.count * ranks,
                                                   " shares, but a layer has only ", experts,
                                                   " experts"));
  }
  std::vector<Holding> parts;
  for (const std::string& name : group.devices) {
    const auto* const device = std::ranges::find(devices, name, &Device::name);
    if (device == devices.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat("--ranks names ", Quoted(name), ", which is not in --devices"));
    }
    parts.push_back({*device, shard.Part(std::ssize(parts), ranks).Of(experts)});
  }
  return parts;
}

// Sizes one model's shares.
class Spreader {
 public:
  Spreader(size_t model, const Checkpoint& checkpoint, LayerCosts& costs)
      : model_(model), checkpoint_(checkpoint), costs_(costs) {}

  // What so many of each layer's experts take of the GPU, which is one of `gpus` that share them.
  absl::StatusOr<uint64_t> ResidentBytes(const GpuRoom& room, int64_t count, int64_t gpus,
                                         bool leads) {
    Cost all;
    for (const auto& [number, stored] : checkpoint_.layers()) {
      EXPERTD_ASSIGN_OR_RETURN(
          const Cost cost,
          costs_.Resident(ShareOf(number, count, leads ? gpus : 0), *room.gpu, room.bytes));
      all = {all.weights + cost.weights, std::max(all.workspace, cost.workspace)};
    }
    // A peer has a workspace for its own calls, and one for its part of the lead's.
    return all.weights + all.workspace * (gpus > 1 && !leads ? 2 : 1);
  }

  absl::StatusOr<Card> ResidentCard(const GpuRoom& room, int64_t gpus, bool leads) {
    int64_t fits = 0, too_many = checkpoint_.held().count + 1;
    while (fits + 1 < too_many) {
      const int64_t count = (fits + too_many) / 2;
      EXPERTD_ASSIGN_OR_RETURN(const uint64_t bytes, ResidentBytes(room, count, gpus, leads));
      (bytes <= room.bytes ? fits : too_many) = count;
    }
    return Card{.most = fits, .held = static_cast<double>(fits)};
  }

  absl::StatusOr<Card> CachedCard(const GpuRoom& room, int64_t gpus, bool leads) {
    Cost fixed;
    uint64_t images = 0, largest = 0;  // Of one expert of each layer.
    for (const auto& [number, stored] : checkpoint_.layers()) {
      const LayerShare share = ShareOf(number, checkpoint_.held().count, leads ? gpus : 0);
      EXPERTD_ASSIGN_OR_RETURN(const CachedCost cost, costs_.Cached(share, *room.gpu));
      fixed = {fixed.weights + cost.on_gpu.weights,
               std::max(fixed.workspace, cost.on_gpu.workspace)};
      images += cost.image_bytes;
      largest = std::max(largest, cost.image_bytes);
    }
    const uint64_t taken = fixed.weights + fixed.workspace * (leads ? 1 : 2);
    const uint64_t left = room.cache_bytes - std::min(room.cache_bytes, taken);
    Card card = {.most = checkpoint_.held().count, .held = static_cast<double>(left) / images};
    while (card.most > 0 && layer::LeastSlots(card.most) * largest > left) --card.most;
    return card;
  }

 private:
  LayerShare ShareOf(int64_t number, int64_t count, int64_t leads) const {
    return {model_, &checkpoint_, number, {checkpoint_.held().first, count}, leads > 1 ? leads : 0};
  }

  const size_t model_;
  const Checkpoint& checkpoint_;
  LayerCosts& costs_;
};

// A GPU that is too full to be timed takes no share, so it needs no rates of its own.
absl::StatusOr<std::vector<GpuRates>> RatesOf(absl::Span<const GpuRoom> rooms,
                                              const ModelOptions& options) {
  constexpr uint64_t kLeastBytes = 1 << 20;
  const AssumedRates assumed;
  std::vector<GpuRates> rates(rooms.size(), {assumed.gpu_bytes_per_s, assumed.link_bytes_per_s});
  if (options.budgets_are_free) return rates;
  std::vector<size_t> timed;
  uint64_t room = UINT64_MAX;
  for (size_t i = 0; i < rooms.size(); ++i) {
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t free, rooms[i].gpu->FreeBytes());
    if (std::min(free, rooms[i].bytes) < kLeastBytes) continue;
    timed.push_back(i);
    room = std::min(room, free / 8);
  }
  for (const size_t i : timed) {
    EXPERTD_ASSIGN_OR_RETURN(rates[i], MeasureGpuRates(*rooms[i].gpu, room));
    spdlog::info("{}: its memory moves {:.0f} GB/s, and its link {:.1f}", rooms[i].gpu->name(),
                 rates[i].memory_bytes_per_s / 1e9, rates[i].link_bytes_per_s / 1e9);
    if (i == timed.front()) std::ranges::fill(rates, GpuRates(rates[i]));
  }
  return rates;
}

// Takes what is resident out of `rooms`.
absl::StatusOr<std::vector<Holding>> Spread(Spreader spreader, const Checkpoint& checkpoint,
                                            Shard shard, absl::Span<const GpuRates> rates,
                                            bool resident, std::vector<GpuRoom>& rooms) {
  const int64_t gpus = std::ssize(rooms);
  std::vector<Card> cards;
  for (const GpuRoom& room : rooms) {
    const bool leads = cards.empty();
    EXPERTD_ASSIGN_OR_RETURN(Card card, resident ? spreader.ResidentCard(room, gpus, leads)
                                                 : spreader.CachedCard(room, gpus, leads));
    card.rates = rates[cards.size()];
    cards.push_back(card);
  }
  const MoeSettings& settings = checkpoint.settings();
  const std::vector<ExpertRange> ranges = DealExperts(
      settings.experts, shard, cards, [&](double cached) { return HitRate(cached, settings); });
  std::vector<Holding> parts;
  for (size_t i = 0; i < ranges.size(); ++i) {
    if (ranges[i].count == 0) continue;
    parts.push_back({rooms[i].gpu, ranges[i]});
    if (!resident) continue;
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t bytes,
                             spreader.ResidentBytes(rooms[i], ranges[i].count, gpus, i == 0));
    rooms[i].Take(bytes);
  }
  return parts;
}

}  // namespace

absl::StatusOr<Assignment> AssignToRanks(absl::Span<const Checkpoint* const> models,
                                         absl::Span<Device* const> devices,
                                         const ModelOptions& options) {
  Assignment assignment;
  for (size_t model = 0; model < models.size(); ++model) {
    const Checkpoint& checkpoint = *models[model];
    const auto& layers = checkpoint.layers();
    const size_t before = assignment.size();
    for (const RankGroup& group : options.ranks) {
      EXPERTD_ASSIGN_OR_RETURN(
          const std::vector<Holding> parts,
          HoldingsOf(group, checkpoint.settings().experts, options.shard, devices));
      for (const auto& [number, stored] : layers) {
        if (number < group.first || number > group.last) continue;
        for (const Holding& part : parts)
          assignment.push_back({{model, &checkpoint, number, part.experts}, part.device});
      }
    }
    if (assignment.size() > before) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("--ranks names no MoE layer of ", Quoted(checkpoint.name()),
                     ": those are among ", layers.begin()->first, " to ", layers.rbegin()->first));
  }
  return assignment;
}

absl::StatusOr<Assignment> AssignByRoom(absl::Span<const Checkpoint* const> models,
                                        std::vector<GpuRoom> rooms, bool resident,
                                        const ModelOptions& options, LayerCosts& costs) {
  Assignment assignment;
  const auto assign = [&](size_t model, absl::Span<const Holding> parts) {
    for (const auto& [number, stored] : models[model]->layers()) {
      for (const Holding& part : parts) {
        const int64_t leads = parts.size() > 1 && &part == parts.data() ? std::ssize(parts) : 0;
        assignment.push_back({{model, models[model], number, part.experts, leads}, part.device});
      }
    }
  };
  std::vector<size_t> large;
  for (size_t model = 0; model < models.size(); ++model) {
    const ExpertRange all = models[model]->held();
    Spreader spreader(model, *models[model], costs);
    large.push_back(model);
    for (size_t i = 0; resident && i < rooms.size(); ++i) {
      EXPERTD_ASSIGN_OR_RETURN(const uint64_t bytes, spreader.ResidentBytes(rooms[i], all.count,
                                                                            /*gpus=*/1, false));
      if (bytes > rooms[i].bytes) continue;
      rooms[i].Take(bytes);
      assign(model, {{rooms[i].gpu, all}});
      large.pop_back();
      break;
    }
  }
  if (large.empty()) return assignment;

  EXPERTD_ASSIGN_OR_RETURN(const std::vector<GpuRates> rates, RatesOf(rooms, options));
  for (const size_t model : large) {
    const auto spread = [&](bool whole) {
      return Spread({model, *models[model], costs}, *models[model], options.shard, rates, whole,
                    rooms);
    };
    std::vector<Holding> parts;
    if (resident) {
      EXPERTD_ASSIGN_OR_RETURN(parts, spread(true));
    }
    if (parts.empty()) {
      EXPERTD_ASSIGN_OR_RETURN(parts, spread(false));
    }
    if (parts.size() < 2) return Assignment();
    assign(model, parts);
  }
  return assignment;
}

}  // namespace expertd::service
