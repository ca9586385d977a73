// A layer on a GPU. All of it is one allocation, which frontends can map if it is exported, and
// which then outlives the daemon. A cached layer has everything there but its routed experts.

#ifndef EXPERTD_SERVICE_MODELS_GPU_LAYER_H_
#define EXPERTD_SERVICE_MODELS_GPU_LAYER_H_

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "service/models/model_layer.h"
#include "service/placement/placement.h"

namespace expertd::service {

struct GpuLayerOptions {
  ExpertRange experts;
  bool exported = false;  // For a device that shares().
  bool cached = false;
};

// Memory of an earlier daemon's that a frontend has kept, and says to hold a layer.
struct HeldLayer {
  Device* device;
  Buffer memory;
  bool cached;
  ExpertRange experts;  // Some of the checkpoint's held().
};

// Of the cache that the layer would be in, without its slots.
layer::CacheShape CacheShapeOf(const Checkpoint& checkpoint, const StoredLayer& stored,
                               ExpertRange experts, int64_t tokens);

// With a workspace for `tokens`. It allocates nothing, as held layers may fill the device.
absl::StatusOr<Cost> GpuLayerCost(const Checkpoint& checkpoint, const StoredLayer& stored,
                                  Device& device, GpuLayerOptions options, int64_t tokens);

// As CreateHostLayer. A cached one must then join its cache.
absl::StatusOr<ModelLayer> CreateGpuLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                                          Device& device, GpuLayerOptions options);
absl::Status JoinCache(ExpertCache& cache, int64_t number, ModelLayer& layer);
// For a layer that has its peers, once each share has joined any cache.
absl::Status JoinPeers(ModelLayer& layer);

// The layer, in the held memory, if every byte that its kernels read there is as this checkpoint
// would make it. `cancelled` is as in ModelOptions.
absl::StatusOr<std::optional<ModelLayer>> AdoptLayer(const Checkpoint& checkpoint,
                                                     const StoredLayer& stored, HeldLayer held,
                                                     const std::function<bool()>& cancelled);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_GPU_LAYER_H_
