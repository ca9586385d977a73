// The MoE layers of a Hugging Face checkpoint, resident on a daemon's devices.

#ifndef EXPERTD_SERVICE_MODELS_MODEL_H_
#define EXPERTD_SERVICE_MODELS_MODEL_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/models/model_layer.h"
#include "service/models/planner.h"
#include "service/placement/model_options.h"

namespace expertd::service {

struct Model {
  std::string name;
  std::string family;       // config.json's model_type.
  std::string fingerprint;  // docs/models.md defines it.
  Shard shard;
  uint64_t bytes = 0;
  Layout layout;
  int64_t stream_tokens = 0;             // Calls of so many or more take a layer's `streamed`.
  std::map<int64_t, ModelLayer> layers;  // By the checkpoint's numbers; dense layers are absent.
};

// Validates the whole checkpoint, and that it fits the devices, before it loads anything. The
// caller makes the layout's reservations. A file that changes meanwhile fails the load, and the
// model reads none of them afterwards.
absl::StatusOr<Model> LoadModel(const std::string& dir, absl::Span<Device* const> devices,
                                const ModelOptions& options = {});

inline absl::StatusOr<Model> LoadModel(const std::string& dir, Device& device,
                                       const ModelOptions& options = {}) {
  return LoadModel(dir, {&device}, options);
}

// What LoadModel would load, as JSON: name, family, fingerprint, sizes and layers. It validates
// the checkpoint in the same way, but needs no device and reads only samples of the weights.
absl::StatusOr<std::string> DescribeModel(const std::string& dir, const ModelOptions& options = {});

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_MODEL_H_
