#include "service/models/model.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/checkpoint/files/json.h"

namespace expertd::service {
namespace {

absl::StatusOr<ModelLayer> CreateAsLaidOut(const Checkpoint& checkpoint, const Layout& layout,
                                           int64_t number) {
  const StoredLayer& stored = checkpoint.layers().at(number);
  EXPERTD_ASSIGN_OR_RETURN(ModelLayer layer,
                           CreateLayer(checkpoint, stored, *layout.homes.at(number)));
  if (!layout.streamed.contains(number)) return layer;
  EXPERTD_ASSIGN_OR_RETURN(layer.streamed,
                           CreateStreamedLayer(checkpoint, stored, layer, *layout.slots));
  return layer;
}

absl::Status InLayer(int64_t number, const absl::Status& status) {
  return {status.code(), absl::StrCat("layer ", number, ": ", status.message())};
}

absl::StatusOr<Model> LoadLayers(const Checkpoint& checkpoint, absl::Span<Device* const> devices,
                                 const ModelOptions& options) {
  Model model = {.name = ValidUtf8(options.name.empty() ? checkpoint.name() : options.name),
                 .family = checkpoint.settings().model_type,
                 .shard = options.shard};
  EXPERTD_ASSIGN_OR_RETURN(model.layout, PlanLayout(checkpoint, devices, options));

  // All the memory first, in case another process takes some meanwhile.
  for (const auto& [number, stored] : checkpoint.layers()) {
    absl::StatusOr<ModelLayer> layer = CreateAsLaidOut(checkpoint, model.layout, number);
    if (!layer.ok()) return InLayer(number, layer.status());
    model.bytes += layer->bytes();
    model.layers.emplace(number, *std::move(layer));
  }

  LoadProgress progress = {.layers = std::ssize(model.layers), .bytes = model.bytes};
  if (options.progress) options.progress(progress);
  for (auto& [number, layer] : model.layers) {
    const absl::Status status =
        FillLayer(checkpoint, checkpoint.layers().at(number), options.cancelled, layer);
    if (!status.ok()) return InLayer(number, status);
    ++progress.layers_done;
    progress.bytes_done += layer.bytes();
    if (options.progress) options.progress(progress);
  }
  return model;
}

}  // namespace

absl::StatusOr<Model> LoadModel(const std::string& dir, absl::Span<Device* const> devices,
                                const ModelOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const Checkpoint checkpoint,
                           Checkpoint::Open(dir, options.dtype, options.shard));
  absl::StatusOr<Model> model = LoadLayers(checkpoint, devices, options);
  if (!model.ok()) {
    EXPERTD_RETURN_IF_ERROR(checkpoint.CheckUnchanged());  // A change would explain the fault.
    return model;
  }
  // This is the last read, and fails if a file has changed since the first.
  EXPERTD_ASSIGN_OR_RETURN(model->fingerprint, checkpoint.Fingerprint());
  return model;
}

}  // namespace expertd::service
