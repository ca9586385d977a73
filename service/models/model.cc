#include "service/models/model.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/host_memory.h"
#include "service/base/quoted.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/checkpoint/files/json.h"

namespace expertd::service {
namespace {

absl::StatusOr<ModelLayer> CreateAsLaidOut(const Checkpoint& checkpoint, const Layout& layout,
                                           const ModelOptions& options, int64_t number) {
  const StoredLayer& stored = checkpoint.layers().at(number);
  Device& home = *layout.homes.at(number);
  if (options.mappable && home.shares()) return CreateMappableLayer(checkpoint, stored, home);
  EXPERTD_ASSIGN_OR_RETURN(ModelLayer layer, CreateLayer(checkpoint, stored, home));
  if (!layout.streamed.contains(number)) return layer;
  EXPERTD_ASSIGN_OR_RETURN(layer.streamed,
                           CreateStreamedLayer(checkpoint, stored, layer, *layout.slots));
  return layer;
}

absl::Status InLayer(int64_t number, const absl::Status& status) {
  return {status.code(), absl::StrCat("layer ", number, ": ", status.message())};
}

// Those that the model does not have yet.
absl::Status LoadLayers(const Checkpoint& checkpoint, const ModelOptions& options, Model& model) {
  for (const auto& [number, layer] : model.layers) model.bytes += layer.bytes();
  LoadProgress progress = {.layers_done = std::ssize(model.layers), .bytes_done = model.bytes};
  // All the memory first, in case another process takes some meanwhile.
  std::vector<int64_t> numbers;
  for (const auto& [number, stored] : checkpoint.layers()) {
    if (model.layers.contains(number)) continue;
    absl::StatusOr<ModelLayer> layer = CreateAsLaidOut(checkpoint, model.layout, options, number);
    if (!layer.ok()) return InLayer(number, layer.status());
    model.bytes += layer->bytes();
    model.layers.emplace(number, *std::move(layer));
    numbers.push_back(number);
  }

  progress.layers = std::ssize(model.layers);
  progress.bytes = model.bytes;
  if (options.progress) options.progress(progress);
  for (const int64_t number : numbers) {
    ModelLayer& layer = model.layers.at(number);
    const auto fill = [&] {
      return FillLayer(checkpoint, checkpoint.layers().at(number), options.cancelled, layer);
    };
    // Host pages are taken only as they are written, and clients may have had them since the plan.
    const absl::Status status =
        layer.device().is_host() ? TakeHostMemory("it", layer.bytes(), fill) : fill();
    if (!status.ok()) return InLayer(number, status);
    ++progress.layers_done;
    progress.bytes_done += layer.bytes();
    if (options.progress) options.progress(progress);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<const ModelLayer*> Model::FindLayer(int64_t number) const {
  if (const auto entry = layers.find(number); entry != layers.end()) return &entry->second;
  return absl::NotFoundError(absl::StrCat(
      "layer ", number, " of ", Quoted(name), " has no experts: its ", layers.size(),
      " MoE layers are among ", layers.begin()->first, " to ", layers.rbegin()->first));
}

void Model::StopStreaming() {
  for (auto& [number, layer] : layers) layer.streamed.reset();
  layout.streamed.clear();
  layout.streaming.clear();
  layout.slots.reset();
}

absl::StatusOr<std::vector<OpenedModel>> OpenModels(absl::Span<const ModelSource> sources,
                                                    const ModelOptions& options) {
  std::vector<OpenedModel> models;
  for (const ModelSource& source : sources) {
    EXPERTD_ASSIGN_OR_RETURN(Checkpoint checkpoint,
                             Checkpoint::Open(source.dir, options.dtype, options.shard, source.root,
                                              options.quantize, source.mtp));
    std::string name = ValidUtf8(source.name.empty() ? checkpoint.name() : source.name);
    if (const auto twin = std::ranges::find(models, name, &OpenedModel::name);
        twin != models.end()) {
      return absl::InvalidArgumentError(absl::StrCat(
          sources[twin - models.begin()].dir.string(), " and ", source.dir.string(),
          " would both be named ", Quoted(name), "; give each --model a --model_name of its own"));
    }
    models.push_back({std::move(name), std::make_shared<Checkpoint>(std::move(checkpoint))});
  }
  return models;
}

void DropUnusedPins(const OpenedModel& model, std::vector<Pin>& pins) {
  const auto& layers = model.checkpoint->layers();
  std::erase_if(pins, [&](const Pin& pin) {
    return layers.lower_bound(pin.first) == layers.upper_bound(pin.last);
  });
}

absl::Status PlanModels(absl::Span<OpenedModel> models, absl::Span<Device* const> devices,
                        const ModelOptions& options, const Claims& loaded) {
  std::vector<Candidate> candidates;
  for (const OpenedModel& model : models)
    candidates.push_back({model.checkpoint.get(), &model.adopted});
  absl::StatusOr<std::vector<Layout>> layouts = PlanLayouts(candidates, devices, options, loaded);
  if (!layouts.ok()) {
    // A change would explain the fault.
    for (const OpenedModel& each : models)
      EXPERTD_RETURN_IF_ERROR(each.checkpoint->CheckUnchanged());
    return layouts.status();
  }
  for (size_t i = 0; i < models.size(); ++i) models[i].layout = std::move((*layouts)[i]);
  return absl::OkStatus();
}

absl::StatusOr<Model> ReadModel(OpenedModel opened, const ModelOptions& options) {
  const Checkpoint& checkpoint = *opened.checkpoint;
  Model model = {.name = std::move(opened.name),
                 .family = checkpoint.settings().model_type,
                 .shard = options.shard,
                 .layout = std::move(opened.layout)};
  model.layers = std::move(opened.adopted);
  std::erase_if(model.layers, [&](const auto& entry) {
    return &entry.second.device() != model.layout.homes.at(entry.first);
  });
  if (absl::Status status = LoadLayers(checkpoint, options, model); !status.ok()) {
    EXPERTD_RETURN_IF_ERROR(checkpoint.CheckUnchanged());  // A change would explain the fault.
    return status;
  }
  model.router_fingerprint = checkpoint.router_fingerprint();
  // This is the last read, and fails if a file has changed since the first.
  EXPERTD_ASSIGN_OR_RETURN(model.fingerprint, checkpoint.Fingerprint());
  return model;
}

absl::StatusOr<Model> LoadModel(const ModelSource& source, Device& device,
                                const ModelOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(std::vector<OpenedModel> models, OpenModels({source}, options));
  EXPERTD_RETURN_IF_ERROR(PlanModels(absl::MakeSpan(models), {&device}, options));
  return ReadModel(std::move(models.front()), options);
}

}  // namespace expertd::service
