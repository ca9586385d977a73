#include "service/models/model.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/host_memory.h"
#include "service/base/quoted.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/checkpoint/files/json.h"
#include "service/models/gpu_layer.h"

namespace expertd::service {
namespace {

// Null if the layer is not cached.
ExpertCache* CacheOf(const Model& model, int64_t number) {
  for (const auto& cache : model.caches) {
    if (std::ranges::binary_search(cache->options().layers, number)) return cache.get();
  }
  return nullptr;
}

absl::Status CreateCaches(const Checkpoint& checkpoint, const ModelOptions& options, Model& model) {
  for (const auto& [gpu, layers, slots] : model.layout.caches) {
    const StoredLayer& first = checkpoint.layers().at(layers.front());
    ExpertCache::Options cache = {.spec = checkpoint.Spec(checkpoint.Routed(first)),
                                  .shape = CacheShapeOf(checkpoint, first, options.reserve_tokens),
                                  .layers = layers,
                                  .stream_tokens = options.stream_tokens,
                                  .batch_invariant = options.batch_invariant,
                                  .exported = options.mappable && gpu->shares()};
    cache.shape.slots = slots;
    EXPERTD_ASSIGN_OR_RETURN(std::shared_ptr<Device> cpu, options.cache_cpu());
    EXPERTD_ASSIGN_OR_RETURN(model.caches.emplace_back(),
                             ExpertCache::Create(*gpu, std::move(cpu), cache));
  }
  return absl::OkStatus();
}

// Unless the model has adopted it.
absl::Status CreateLayer(const Checkpoint& checkpoint, const ModelOptions& options, int64_t number,
                         Model& model) {
  const StoredLayer& stored = checkpoint.layers().at(number);
  Device& home = *model.layout.homes.at(number);
  ExpertCache* const cache = CacheOf(model, number);
  if (!model.layers.contains(number)) {
    const GpuLayerOptions on_gpu = {options.mappable && home.shares(), cache != nullptr};
    EXPERTD_ASSIGN_OR_RETURN(ModelLayer layer,
                             home.is_host() ? CreateHostLayer(checkpoint, stored, home)
                                            : CreateGpuLayer(checkpoint, stored, home, on_gpu));
    model.layers.emplace(number, std::move(layer));
  }
  return cache == nullptr ? absl::OkStatus() : JoinCache(*cache, number, model.layers.at(number));
}

absl::Status InLayer(int64_t number, const absl::Status& status) {
  return {status.code(), absl::StrCat("layer ", number, ": ", status.message())};
}

// The model has only the layers that it may adopt.
absl::Status LoadLayers(const Checkpoint& checkpoint, const ModelOptions& options, Model& model) {
  std::erase_if(model.layers, [&](const auto& entry) {
    const auto& [number, layer] = entry;
    const bool cached = std::ranges::any_of(model.layout.caches, [&](const Layout::Cache& cache) {
      return std::ranges::binary_search(cache.layers, entry.first);
    });
    return &layer.device() != model.layout.homes.at(number) || layer.routed.cached != cached;
  });
  // All the memory first, in case another process takes some meanwhile.
  EXPERTD_RETURN_IF_ERROR(CreateCaches(checkpoint, options, model));
  std::set<int64_t> adopted;
  for (const auto& [number, stored] : checkpoint.layers()) {
    if (model.layers.contains(number)) adopted.insert(number);
    if (absl::Status made = CreateLayer(checkpoint, options, number, model); !made.ok())
      return InLayer(number, made);
    model.bytes += model.layers.at(number).bytes();
  }

  LoadProgress progress = {.layers = std::ssize(model.layers), .bytes = model.bytes};
  if (options.progress) options.progress(progress);
  for (auto& entry : model.layers) {
    const int64_t number = entry.first;
    ModelLayer& layer = entry.second;
    const auto fill = [&] {
      return FillLayer(checkpoint, number, adopted.contains(number), options.cancelled, layer);
    };
    // Host pages are taken only as they are written, and clients may have had them since the plan.
    const absl::Status status =
        layer.host_bytes() > 0 ? TakeHostMemory("it", layer.host_bytes(), fill) : fill();
    if (!status.ok()) return InLayer(number, status);
    ++progress.layers_done;
    progress.bytes_done += layer.bytes();
    if (options.progress) options.progress(progress);
  }
  for (const auto& cache : model.caches) EXPERTD_RETURN_IF_ERROR(cache->Start());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<const ModelLayer*> Model::FindLayer(int64_t number) const {
  if (const auto entry = layers.find(number); entry != layers.end()) return &entry->second;
  return absl::NotFoundError(absl::StrCat(
      "layer ", number, " of ", Quoted(name), " has no experts: its ", layers.size(),
      " MoE layers are among ", layers.begin()->first, " to ", layers.rbegin()->first));
}

absl::StatusOr<std::vector<OpenedModel>> OpenModels(absl::Span<const ModelSource> sources,
                                                    const ModelOptions& options) {
  std::vector<OpenedModel> models;
  for (const ModelSource& source : sources) {
    EXPERTD_ASSIGN_OR_RETURN(Checkpoint checkpoint,
                             Checkpoint::Open(source.dir, options.dtype, options.shard, source.root,
                                              options.quantize, source.mtp));
    checkpoint.set_rounding(options.RoundingFor(checkpoint.DeclaredActivations()));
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
