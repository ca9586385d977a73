// Finds what checkpoints' layers cost on each device, and lays the models out.

#ifndef EXPERTD_SERVICE_MODELS_PLANNER_H_
#define EXPERTD_SERVICE_MODELS_PLANNER_H_

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/models/model_layer.h"
#include "service/placement/budget.h"
#include "service/placement/model_options.h"

namespace expertd::service {

class Checkpoint;

// Where one model lies.
struct Layout {
  struct Cache {
    Device* gpu;
    std::vector<int64_t> layers;
    int64_t slots;
  };

  std::map<int64_t, Device*> homes;  // By layer. That of a cached layer is its cache's GPU.
  std::vector<Cache> caches;
  Claims claims;
};

// A model to lay out. Both are borrowed.
struct Candidate {
  const Checkpoint* checkpoint;
  const std::map<int64_t, ModelLayer>* adopted;  // Its layers that lie on a device already.
};

// One layout for each, which together fit beside the models that are `loaded`. Earlier ones get the
// earlier devices. It reads no expert: a layer's cost is found by making an empty one, as modules
// pad weights.
absl::StatusOr<std::vector<Layout>> PlanLayouts(absl::Span<const Candidate> models,
                                                absl::Span<Device* const> devices,
                                                const ModelOptions& options, Claims loaded = {});

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_PLANNER_H_
