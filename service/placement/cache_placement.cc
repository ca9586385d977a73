#include "service/placement/cache_placement.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "kernels/layer/cached_call.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

// A cache's slots are one allocation, of whole pages unless it is under half of one.
constexpr uint64_t kGpuPage = 2 << 20;

using CachedCosts = std::map<size_t, CachedCost>;  // By a layer's index in the list.

uint64_t HostBytes(const CachedCost& cost) { return cost.experts * cost.image_bytes; }

// Each cache gets the same share of its experts, or its fewest slots if those are more. None if
// together they would take more than `most`.
std::optional<std::map<size_t, int64_t>> DealSlots(const CachedCosts& cached, uint64_t most,
                                                   uint64_t wanted) {
  struct Cache {
    CachedCost cost;
    int64_t experts = 0;
  };
  std::vector<Cache> caches;
  double bytes_left = 0;  // Of the experts whose caches have no slots yet.
  for (const auto& [index, cost] : cached) {
    auto cache = std::ranges::find(caches, cost.cache, [](const Cache& c) { return c.cost.cache; });
    if (cache == caches.end()) cache = caches.insert(cache, {cost});
    cache->experts += cost.experts;
    bytes_left += HostBytes(cost);
  }
  // A cache of few layers may need more than its share, so those go first.
  std::ranges::stable_sort(caches, {}, [](const Cache& c) { return c.experts / c.cost.experts; });
  std::map<size_t, int64_t> slots;
  uint64_t taken = 0;
  for (const auto& [cost, experts] : caches) {
    const double own_bytes = experts * cost.image_bytes;
    const auto share =
        static_cast<uint64_t>((wanted - std::min(wanted, taken)) * (own_bytes / bytes_left));
    bytes_left -= own_bytes;
    const uint64_t bytes =
        share < kGpuPage ? std::min(share, kGpuPage / 2 - 1) : share / kGpuPage * kGpuPage;
    slots[cost.cache] = std::max(std::min<int64_t>(bytes / cost.image_bytes, experts),
                                 layer::LeastSlots(cost.experts));
    const uint64_t used = slots[cost.cache] * cost.image_bytes;
    taken += used < kGpuPage / 2 ? used : RoundUp(used, kGpuPage);
  }
  if (taken > most) return std::nullopt;
  return slots;
}

absl::StatusOr<std::optional<CachePlacement>> TryCache(absl::Span<const int64_t> layers,
                                                       absl::Span<const Site> sites,
                                                       absl::Span<const Pin> pins,
                                                       const CacheSite& cache) {
  const Site &gpu = sites[cache.gpu], &host = sites[cache.host];
  std::vector<Site> boundless(sites.begin(), sites.end());
  boundless[cache.host].bytes = UINT64_MAX;
  EXPERTD_ASSIGN_OR_RETURN(const Placement whole, PlaceLayers(layers, boundless, pins));
  const auto movable = [&](size_t index) {
    const size_t site = whole.site_of.at(index);
    const auto pinned = [&](const Pin& pin) {
      return layers[index] >= pin.first && layers[index] <= pin.last;
    };
    return (site == cache.gpu || site == cache.host) && !gpu.held.contains(index) &&
           std::ranges::none_of(pins, pinned);
  };
  std::set<size_t> spilling;  // Models.
  for (const auto& [index, site] : whole.site_of) {
    if (site == cache.host && movable(index)) spilling.insert(cache.model_of[index]);
  }

  CachePlacement placement = {.site_of = whole.site_of};
  CachedCosts cached;
  std::vector<Cost> used(sites.size());
  used[cache.gpu].workspace = gpu.loaded.workspace;
  const auto add = [&](size_t site, Cost cost) {
    used[site] = {used[site].weights + cost.weights,
                  std::max(used[site].workspace, cost.workspace)};
  };
  for (auto& [index, site] : placement.site_of) {
    if (spilling.contains(cache.model_of[index]) && movable(index)) {
      EXPERTD_ASSIGN_OR_RETURN(cached[index], cache.cost(index));
      add(cache.host, {HostBytes(cached[index])});
      site = cache.gpu;
    } else {
      EXPERTD_ASSIGN_OR_RETURN(const Cost cost, sites[site].cost(index));
      add(site, cost);
    }
  }
  // Where host memory is short, layers stay on the GPU whole, and so need none.
  while (!cached.empty() && used[cache.host].weights + used[cache.host].workspace > host.bytes) {
    const auto first = cached.extract(cached.begin());
    used[cache.host].weights -= HostBytes(first.mapped());
    EXPERTD_ASSIGN_OR_RETURN(const Cost cost, gpu.cost(first.key()));
    add(cache.gpu, cost);
  }
  for (const auto& [index, cost] : cached) {
    add(cache.gpu, cost.on_gpu);
    placement.cache_of[index] = cost.cache;
  }
  const uint64_t taken = used[cache.gpu].weights + used[cache.gpu].workspace;
  if (cached.empty() || taken > gpu.bytes) return std::nullopt;
  auto slots = DealSlots(cached, gpu.bytes - taken, std::max(cache.wanted_bytes, taken) - taken);
  if (!slots) return std::nullopt;
  placement.slots = *std::move(slots);
  return placement;
}

}  // namespace

uint64_t FrontendRoom(uint64_t card_bytes, uint64_t dense_bytes) {
  // A small card needs a larger share for a KV cache of any use.
  return dense_bytes + std::max(card_bytes / 10 * 3, std::min(card_bytes / 2, uint64_t{7} << 30));
}

absl::StatusOr<CachePlacement> PlaceWithCache(absl::Span<const int64_t> layers,
                                              absl::Span<const Site> sites,
                                              absl::Span<const Pin> pins,
                                              const std::optional<CacheSite>& cache) {
  if (cache) {
    absl::StatusOr<std::optional<CachePlacement>> cached = TryCache(layers, sites, pins, *cache);
    // A GPU that cannot run these experts at all leaves them to the CPU.
    if (!cached.ok() && !absl::IsUnimplemented(cached.status())) return cached.status();
    if (cached.ok() && *cached) return **std::move(cached);
  }
  EXPERTD_ASSIGN_OR_RETURN(Placement whole, PlaceLayers(layers, sites, pins));
  return CachePlacement{.site_of = std::move(whole.site_of)};
}

}  // namespace expertd::service
