// Which GPU takes which of each layer's experts, where a daemon has several.

#ifndef EXPERTD_SERVICE_MODELS_GPU_SHARES_H_
#define EXPERTD_SERVICE_MODELS_GPU_SHARES_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/models/layer_costs.h"

namespace expertd::service {

struct AssignedShare {
  LayerShare share;
  Device* device;
};

// A layer's shares follow each other, in the order of their experts.
using Assignment = std::vector<AssignedShare>;

// As --ranks has it. Layers that no group has are left out.
absl::StatusOr<Assignment> AssignToRanks(absl::Span<const Checkpoint* const> models,
                                         absl::Span<Device* const> devices,
                                         const ModelOptions& options);

struct GpuRoom {
  Device* gpu;
  uint64_t bytes;        // For resident experts.
  uint64_t cache_bytes;  // That a cache would take instead; 0 if there can be none.

  void Take(uint64_t taken) {
    bytes -= std::min(bytes, taken);
    cache_bytes -= std::min(cache_bytes, taken);
  }
};

// A model that fits one GPU goes whole on the first that has room, and any other is spread over
// all. With `resident` false every model is to be cached. It is empty if no two GPUs have room for
// a share of some model.
absl::StatusOr<Assignment> AssignByRoom(absl::Span<const Checkpoint* const> models,
                                        std::vector<GpuRoom> rooms, bool resident,
                                        const ModelOptions& options, LayerCosts& costs);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_GPU_SHARES_H_
