// The MoE layers of a Hugging Face checkpoint, resident on a daemon's devices.

#ifndef EXPERTD_SERVICE_MODELS_MODEL_H_
#define EXPERTD_SERVICE_MODELS_MODEL_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/models/model_layer.h"
#include "service/models/planner.h"
#include "service/placement/model_options.h"

namespace expertd::service {

struct Model {
  absl::StatusOr<const ModelLayer*> FindLayer(int64_t number) const;

  std::string name;
  std::string family;       // config.json's model_type.
  std::string fingerprint;  // docs/models.md defines it.
  std::string router_fingerprint;
  Shard shard;
  uint64_t bytes = 0;
  bool in_root = false;  // Its folder lies in --model_root, so it can be loaded again.
  Layout layout;
  std::vector<std::unique_ptr<ExpertCache>> caches;  // As in the layout.
  std::map<int64_t, ModelLayer> layers;  // By the checkpoint's numbers; dense layers are absent.
};

// A checkpoint to load.
struct ModelSource {
  // NOLINTNEXTLINE(google-explicit-constructor): a folder is all that most sources are.
  ModelSource(std::filesystem::path folder, std::string model_name = "")
      : dir(std::move(folder)), name(std::move(model_name)) {}

  std::filesystem::path dir;
  std::string name;            // By default the folder's, or "org/name" for one in the Hub's cache.
  std::filesystem::path root;  // Optional: a canonical path outside which no file is read.
  bool mtp = false;  // The checkpoint's layers of multi-token prediction, in place of its others.
};

// A checkpoint that has been validated.
struct OpenedModel {
  std::string name;
  std::shared_ptr<const Checkpoint> checkpoint;
  std::multimap<int64_t, ModelLayer> adopted;  // Checked already, in an earlier daemon's memory.
  Layout layout;                               // Once it has been planned.
};

// Validates the checkpoints, and that their names differ.
absl::StatusOr<std::vector<OpenedModel>> OpenModels(absl::Span<const ModelSource> sources,
                                                    const ModelOptions& options);

// Leaves only the pins that name one of the model's MoE layers.
void DropUnusedPins(const OpenedModel& model, std::vector<Pin>& pins);

// Gives each its layout, or fails if they do not all fit beside the models that are `loaded`.
absl::Status PlanModels(absl::Span<OpenedModel> models, absl::Span<Device* const> devices,
                        const ModelOptions& options, const Claims& loaded = {});

// Reads the weights of a model that has been planned. The caller reserves the workspaces. A file
// that has changed since it was opened fails the load, and the model reads none afterwards.
absl::StatusOr<Model> ReadModel(OpenedModel opened, const ModelOptions& options);

// Those three steps, for one model on one device.
absl::StatusOr<Model> LoadModel(const ModelSource& source, Device& device,
                                const ModelOptions& options = {});

// The devices for which a description plans.
struct Machine {
  std::vector<std::unique_ptr<Device>> devices;
  decltype(ModelOptions::cache_cpu) cache_cpu;
  bool stated = false;  // It is another machine, whose memory the budgets state.
};

// What would be loaded, as JSON: name, family, fingerprint, sizes and layers. It reads only samples
// of the weights. Several models give an array. `open_machine` is optional: with it, the models are
// also planned, and a refusal becomes part of the description.
absl::StatusOr<std::string> DescribeModels(
    absl::Span<const ModelSource> sources, const ModelOptions& options = {},
    const std::function<absl::StatusOr<Machine>()>& open_machine = {});

// The router_fingerprint alone, for checkpoints whose routed experts may be absent.
absl::StatusOr<std::string> DescribeRouters(absl::Span<const ModelSource> sources);

inline absl::StatusOr<std::string> DescribeModel(const ModelSource& source) {
  return DescribeModels({source});
}

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_MODEL_H_
