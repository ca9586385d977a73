// One MoE layer of a checkpoint, on a device.

#ifndef EXPERTD_SERVICE_MODELS_MODEL_LAYER_H_
#define EXPERTD_SERVICE_MODELS_MODEL_LAYER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/layer/moe_layer.h"
#include "service/cache/served_call.h"
#include "service/checkpoint/shard.h"
#include "service/device/device.h"
#include "service/models/experts.h"
#include "service/models/spread_stages.h"

namespace expertd::service {

class Checkpoint;
struct StoredExpert;
struct StoredLayer;

// What a layer whose routed experts are cached has besides.
struct CachedLayer {
  ExpertCache& cache;
  CachedStages stages;
  CachedStages cpu_only;  // For a call that names the CPU as its device.
};

// What a layer that is spread over several GPUs has besides, for calls on all its experts.
struct SpreadLayer {
  SpreadStages stages;
  std::optional<SpreadStages> cpu_only;  // As in CachedLayer, if every share is cached.
};

// A layer on one device, or one GPU's share of a spread layer. Each share has the router and the
// shared experts, so it is called and mapped alone as a shard is.
struct ModelLayer {
  ops::Layer view;  // Has passed ops::Check. It borrows from the members below, moved or not.
  ResidentExperts routed;
  std::optional<Experts> shared;
  // The router and everything else that is not an expert. On a GPU also the experts, unless cached.
  Buffer memory;
  std::unique_ptr<CachedLayer> cached;  // Optional.
  // The first share of a spread layer stands for the layer, and owns the others.
  std::vector<ModelLayer> peers;
  std::unique_ptr<SpreadLayer> spread;  // Null also if their GPUs cannot run one call together.

  // This one, and then its peers.
  std::vector<const ModelLayer*> shares() const;
  // The rest is of this share alone.
  ExpertRange range() const { return {view.first_expert, view.routed.spec.experts}; }
  Device& device() const { return routed.weights.device(); }
  int64_t hidden() const { return view.hidden(); }
  uint64_t shared_bytes() const { return shared ? shared->bytes() : 0; }
  uint64_t host_bytes() const {
    if (device().is_host()) return memory.bytes() + routed.weights.bytes() + shared_bytes();
    return routed.cached ? routed.weights.bytes() : 0;
  }
  uint64_t bytes() const { return host_bytes() + (device().is_host() ? 0 : memory.bytes()); }
};

// Copies the tensors that are not experts from the host to their places on the device.
absl::Status UploadTensors(Device& device, ops::Layer on_host, ops::Layer placed);
// `view` has its tensors in `memory`, and gets the experts' handles.
ModelLayer AssembleLayer(ops::Layer view, Experts routed, std::optional<Experts> shared,
                         Buffer memory);
// Reads each expert for `use`, on up to so many threads, until one fails. `cancelled` is as in
// ModelOptions.
absl::Status ForEachExpert(
    const Checkpoint& checkpoint, absl::Span<const StoredExpert> stored, int threads,
    const std::function<bool()>& cancelled,
    absl::FunctionRef<absl::Status(int64_t, const ExpertdExpertSource&)> use);
// How many should pack images of that size at once.
int ThreadsForImages(uint64_t image_bytes);

// With all its memory, and everything in place but the experts.
absl::StatusOr<ModelLayer> CreateHostLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                                           Device& host);

// Stores the experts. An `adopted` layer lacks only those that are cached.
absl::Status FillLayer(const Checkpoint& checkpoint, int64_t number, bool adopted,
                       const std::function<bool()>& cancelled, ModelLayer& layer);

// Enough for any one call on the layer of up to `tokens`.
absl::StatusOr<uint64_t> WorkspaceBytes(const ops::Layer& layer, const StagePolicy& policy,
                                        Device& device, int64_t tokens);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_MODEL_LAYER_H_
