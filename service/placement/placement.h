// Which device each layer goes on, whole. It touches no device.

#ifndef EXPERTD_SERVICE_PLACEMENT_PLACEMENT_H_
#define EXPERTD_SERVICE_PLACEMENT_PLACEMENT_H_

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/placement/model_options.h"

namespace expertd::service {

// Layers on one device share a workspace, so their weights add up and their workspaces do not.
struct Cost {
  uint64_t weights = 0;
  uint64_t workspace = 0;
};

struct Site {
  std::string name;
  uint64_t bytes = 0;
  bool budgeted = false;  // `bytes` is a budget, and not what is free.
  Cost loaded;  // Of models that are there already. `bytes` has room for their workspace alone.
  std::set<size_t> held;  // The indices of layers that lie here already. `bytes` includes them.
  // Of the layer at an index in the list. Asked only if the layer is tried here.
  std::function<absl::StatusOr<Cost>(size_t index)> cost;
};

struct Placement {
  std::map<size_t, size_t> site_of;  // By a layer's index in the list.
  std::vector<Cost> used;            // By site.
};

// `layers` are the numbers of one model's layers after another's, and a pin applies to each model.
// Pinned layers go first, and then held ones. Each of the others, in order, goes on the first
// site with room. RESOURCE_EXHAUSTED gives the memory that is needed and found.
absl::StatusOr<Placement> PlaceLayers(absl::Span<const int64_t> layers,
                                      absl::Span<const Site> sites, absl::Span<const Pin> pins);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_PLACEMENT_PLACEMENT_H_
