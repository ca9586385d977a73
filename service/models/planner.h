// Finds what checkpoints' layers cost on each device, and lays the models out.

#ifndef EXPERTD_SERVICE_MODELS_PLANNER_H_
#define EXPERTD_SERVICE_MODELS_PLANNER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/models/model_layer.h"
#include "service/placement/budget.h"
#include "service/placement/model_options.h"
#include "service/placement/streaming.h"

namespace expertd::service {

class Checkpoint;

// Where one model lies.
struct Layout {
  std::map<int64_t, Device*> homes;       // By layer.
  Claims resident;                        // Of the layers on their homes.
  Claims streaming;                       // What streaming takes besides.
  std::unique_ptr<StreamingSlots> slots;  // Null if no layer is streamed.
  std::set<int64_t> streamed;
  std::string why_not_streamed;  // If that was asked for, and there is a GPU for it.

  // Adds both kinds of its claims to `all`.
  void AddClaimsTo(Claims& all) const;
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
