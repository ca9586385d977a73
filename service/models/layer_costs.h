// What a checkpoint's layers, or shares of them, would take of a device.

#ifndef EXPERTD_SERVICE_MODELS_LAYER_COSTS_H_
#define EXPERTD_SERVICE_MODELS_LAYER_COSTS_H_

#include <cstdint>
#include <map>
#include <string>
#include <tuple>

#include "absl/status/statusor.h"
#include "service/checkpoint/checkpoint.h"
#include "service/placement/cache_placement.h"
#include "service/placement/model_options.h"

namespace expertd::service {

// What is placed as one: a layer, with all or some of its routed experts.
struct LayerShare {
  size_t model;  // Among those that are being planned.
  const Checkpoint* checkpoint;
  int64_t number;
  ExpertRange experts;
  // For the first share of a layer whose calls on all its shares have a reserved workspace: how
  // many shares that has.
  int64_t leads = 0;

  const StoredLayer& stored() const { return checkpoint->layers().at(number); }
  ExpertdExpertsSpec spec() const {
    return checkpoint->Spec(checkpoint->Routed(stored(), experts));
  }
};

// It reads no expert: a cost is found by making an empty layer, as modules pad weights. That is
// done once for layers that are alike.
class LayerCosts {
 public:
  explicit LayerCosts(const ModelOptions& options) : options_(options) {}

  // With its experts resident. For a share that is larger than `room`, it may be only a bound.
  absl::StatusOr<Cost> Resident(const LayerShare& share, Device& device, uint64_t room);
  absl::StatusOr<CachedCost> Cached(const LayerShare& share, Device& gpu);

 private:
  absl::StatusOr<Cost> OnGpu(const LayerShare& share, Device& gpu, bool cached);

  const ModelOptions& options_;
  std::map<std::tuple<Device*, std::string, bool>, Cost> costs_;  // By kind, and if it is cached.
  std::map<std::string, size_t> caches_;                          // Their numbers, by kind.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_LAYER_COSTS_H_
