// One MoE layer of a checkpoint, on a device.

#ifndef EXPERTD_SERVICE_MODELS_MODEL_LAYER_H_
#define EXPERTD_SERVICE_MODELS_MODEL_LAYER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/layer/moe_layer.h"
#include "service/device/device.h"
#include "service/models/experts.h"
#include "service/placement/streaming.h"

namespace expertd::service {

class Checkpoint;
struct StoredExpert;
struct StoredLayer;

// A host layer's copy for a GPU.
struct StreamedLayer {
  ops::Layer view;  // With the host's experts, which `policy` stands in for.
  Buffer tensors;
  StreamingPolicy policy;

  Device& device() const { return policy.device(); }
};

struct ModelLayer {
  ops::Layer view;  // Has passed ops::Check. It borrows from the members below, moved or not.
  ResidentExperts routed;
  std::optional<Experts> shared;
  // The router and everything else that is not an expert, and if it is mappable the experts too.
  Buffer memory;
  bool mappable = false;
  std::unique_ptr<StreamedLayer> streamed;  // Optional.

  Device& device() const { return routed.weights.device(); }
  int64_t hidden() const { return view.hidden(); }
  uint64_t shared_bytes() const { return shared ? shared->bytes() : 0; }
  uint64_t bytes() const {
    return memory.bytes() + (mappable ? 0 : routed.weights.bytes() + shared_bytes());
  }
};

// Copies the tensors that are not experts from the host to their places on the device.
absl::Status UploadTensors(Device& device, ops::Layer on_host, ops::Layer placed);
// `view` has its tensors in `memory`, and gets the experts' handles.
ModelLayer AssembleLayer(ops::Layer view, Experts routed, std::optional<Experts> shared,
                         Buffer memory);
// Reads each expert in turn, for `use`. `cancelled` is as in ModelOptions.
absl::Status ForEachExpert(
    const Checkpoint& checkpoint, absl::Span<const StoredExpert> stored,
    const std::function<bool()>& cancelled,
    absl::FunctionRef<absl::Status(int64_t, const ExpertdExpertSource&)> use);

// Each with all its device memory, and everything in place but the experts.
absl::StatusOr<ModelLayer> CreateLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                                       Device& device);
absl::StatusOr<std::unique_ptr<StreamedLayer>> CreateStreamedLayer(const Checkpoint& checkpoint,
                                                                   const StoredLayer& stored,
                                                                   const ModelLayer& on_host,
                                                                   StreamingSlots& slots);

// Stores the experts, and those of `layer.streamed`.
absl::Status FillLayer(const Checkpoint& checkpoint, const StoredLayer& stored,
                       const std::function<bool()>& cancelled, ModelLayer& layer);

// Enough for any one call on the layer of up to `tokens`.
absl::StatusOr<uint64_t> WorkspaceBytes(const ops::Layer& layer, const StagePolicy& policy,
                                        Device& device, int64_t tokens);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_MODEL_LAYER_H_
