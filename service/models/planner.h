// Finds what a checkpoint's layers cost on each device, and lays the model out.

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
#include "service/placement/model_options.h"
#include "service/placement/streaming.h"

namespace expertd::service {

class Checkpoint;

// The workspace of one queue.
struct Reservation {
  Device* device;
  bool streaming;
  uint64_t bytes;
  uint64_t limit;                 // That it may grow to.
  uint64_t limit_unstreamed = 0;  // The same, if streaming is given up.
};

struct Layout {
  std::map<int64_t, Device*> homes;  // By layer.
  std::vector<Reservation> reservations;
  std::unique_ptr<StreamingSlots> slots;  // Null if no layer is streamed.
  std::set<int64_t> streamed;
  std::string why_not_streamed;  // If that was asked for, and there is a GPU for it.
};

// It reads no expert. A layer's cost is found by making an empty one, as modules pad weights.
absl::StatusOr<Layout> PlanLayout(const Checkpoint& checkpoint, absl::Span<Device* const> devices,
                                  const ModelOptions& options);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_PLANNER_H_
