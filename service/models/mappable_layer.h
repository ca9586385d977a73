// A layer in one allocation that frontends can map, and that so outlives the daemon.

#ifndef EXPERTD_SERVICE_MODELS_MAPPABLE_LAYER_H_
#define EXPERTD_SERVICE_MODELS_MAPPABLE_LAYER_H_

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "service/models/model_layer.h"
#include "service/placement/placement.h"

namespace expertd::service {

// Memory of an earlier daemon's that a frontend has kept, and says to hold a layer.
struct HeldLayer {
  Device* device;
  Buffer memory;
};

// All of these are for a device that shares().

// With a workspace for `tokens`. It allocates nothing, as held layers may fill the device.
absl::StatusOr<Cost> MappableCost(const Checkpoint& checkpoint, const StoredLayer& stored,
                                  Device& device, int64_t tokens);

// As CreateLayer.
absl::StatusOr<ModelLayer> CreateMappableLayer(const Checkpoint& checkpoint,
                                               const StoredLayer& stored, Device& device);

// The whole layer, in the held memory, if every byte that its kernels read is as this checkpoint
// would make it. `cancelled` is as in ModelOptions.
absl::StatusOr<std::optional<ModelLayer>> AdoptLayer(const Checkpoint& checkpoint,
                                                     const StoredLayer& stored, HeldLayer held,
                                                     const std::function<bool()>& cancelled);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_MAPPABLE_LAYER_H_
