// Finds what checkpoints' layers cost on each device, and lays the models out.

#ifndef EXPERTD_SERVICE_MODELS_PLANNER_H_
#define EXPERTD_SERVICE_MODELS_PLANNER_H_

#include <cstdint>
#include <map>
#include <optional>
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
  struct Share {
    Device* device;  // That of cached experts is their cache's GPU.
    ExpertRange experts;
  };
  struct Cache {
    Device* gpu;
    ExpertRange experts;  // Of each of its layers.
    std::vector<int64_t> layers;
    int64_t slots;
  };

  // The index of the cache that has the layer's share on that device, if any does.
  std::optional<size_t> CacheOf(int64_t layer, const Device& device) const;

  std::map<int64_t, std::vector<Share>> shares;  // By layer. Only a spread one has several.
  std::vector<Cache> caches;
  Claims claims;
};

// A model to lay out. Both are borrowed.
struct Candidate {
  const Checkpoint* checkpoint;
  const std::multimap<int64_t, ModelLayer>*
      adopted;  // Its layers' shares that lie on a device already.
};

// One layout for each, which together fit beside the models that are `loaded`. Earlier ones get the
// earlier devices. It reads no expert.
absl::StatusOr<std::vector<Layout>> PlanLayouts(absl::Span<const Candidate> models,
                                                absl::Span<Device* const> devices,
                                                const ModelOptions& options, Claims loaded = {});

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_PLANNER_H_
