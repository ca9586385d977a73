// Which layers a GPU caches, and with how many slots. It touches no device.

#ifndef EXPERTD_SERVICE_PLACEMENT_CACHE_PLACEMENT_H_
#define EXPERTD_SERVICE_PLACEMENT_CACHE_PLACEMENT_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/placement/placement.h"

namespace expertd::service {

// Of a layer whose routed experts are cached.
struct CachedCost {
  Cost on_gpu;  // Without slots: its router, its shared experts and its workspace.
  uint64_t image_bytes;
  int64_t experts;
  size_t cache;  // Layers with the same number share one.
};

struct CacheSite {
  size_t gpu, host;  // Among the sites.
  // Of the GPU site's bytes, those to take if the cache can do with so few.
  uint64_t wanted_bytes;
  absl::Span<const size_t> model_of;  // By a layer's index in the list.
  std::function<absl::StatusOr<CachedCost>(size_t index)> cost;
};

struct CachePlacement {
  std::map<size_t, size_t> site_of;   // By a layer's index in the list. A cached one is on the GPU.
  std::map<size_t, size_t> cache_of;  // Likewise, of the cached ones.
  std::map<size_t, int64_t> slots;    // By cache.
};

// What a frontend is left of a card, for its own weights and for its KV cache and activations.
uint64_t FrontendRoom(uint64_t card_bytes, uint64_t dense_bytes);

// As PlaceLayers. But a model that would have layers in host memory has those cached, and also the
// ones that the GPU would have held, as far as host memory has room for them. Pinned and held
// layers stay whole. Nothing is cached if the GPU has no room for the smallest cache.
absl::StatusOr<CachePlacement> PlaceWithCache(absl::Span<const int64_t> layers,
                                              absl::Span<const Site> sites,
                                              absl::Span<const Pin> pins,
                                              const std::optional<CacheSite>& cache);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_PLACEMENT_CACHE_PLACEMENT_H_
