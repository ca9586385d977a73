#include "service/models/model.h"

#include <algorithm>
#include <iterator>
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

using Adopted = std::multimap<int64_t, ModelLayer>;

absl::Status CreateCaches(const Checkpoint& checkpoint, const ModelOptions& options, Model& model) {
  std::set<const Device*> gpus;
  for (const Layout::Cache& cache : model.layout.caches) gpus.insert(cache.gpu);
  for (const auto& [gpu, experts, layers, slots] : model.layout.caches) {
    const StoredLayer& first = checkpoint.layers().at(layers.front());
    ExpertCache::Options cache = {
        .spec = checkpoint.Spec(Checkpoint::Routed(first, experts)),
        .shape = CacheShapeOf(checkpoint, first, experts, options.reserve_tokens),
        .first_expert = experts.first,
        .layers = layers,
        .stream_tokens = options.stream_tokens,
        .batch_invariant = options.batch_invariant,
        .exported = options.mappable && gpu->shares()};
    cache.shape.slots = slots;
    EXPERTD_ASSIGN_OR_RETURN(std::shared_ptr<Device> cpu, options.cache_cpu(std::ssize(gpus)));
    EXPERTD_ASSIGN_OR_RETURN(model.caches.emplace_back(),
                             ExpertCache::Create(*gpu, std::move(cpu), cache));
  }
  return absl::OkStatus();
}

bool IsPlanned(const Layout& layout, int64_t number, const ModelLayer& share) {
  if (!layout.shares.contains(number)) return false;
  return std::ranges::any_of(layout.shares.at(number), [&](const Layout::Share& planned) {
    return planned.device == &share.device() && planned.experts == share.range() &&
           share.routed.cached == layout.CacheOf(number, share.device()).has_value();
  });
}

// Adds a layer to the model. It takes its shares from `adopted` where it can, and notes those in
// `filled`.
absl::Status CreateLayer(const Checkpoint& checkpoint, const ModelOptions& options, int64_t number,
                         Adopted& adopted, std::set<const void*>& filled, Model& model) {
  const StoredLayer& stored = checkpoint.layers().at(number);
  std::vector<ModelLayer> shares;
  for (const Layout::Share& share : model.layout.shares.at(number)) {
    Device& home = *share.device;
    const std::optional<size_t> cache = model.layout.CacheOf(number, home);
    const auto [first, end] = adopted.equal_range(number);
    const auto held =
        std::find_if(first, end, [&](const auto& each) { return &each.second.device() == &home; });
    if (held != end) {
      filled.insert(held->second.memory.data());
      shares.push_back(std::move(adopted.extract(held).mapped()));
    } else {
      const GpuLayerOptions on_gpu = {share.experts, options.mappable && home.shares(),
                                      cache.has_value()};
      EXPERTD_ASSIGN_OR_RETURN(ModelLayer made,
                               home.is_host() ? CreateHostLayer(checkpoint, stored, home)
                                              : CreateGpuLayer(checkpoint, stored, home, on_gpu));
      shares.push_back(std::move(made));
    }
    if (cache) EXPERTD_RETURN_IF_ERROR(JoinCache(*model.caches[*cache], number, shares.back()));
    model.bytes += shares.back().bytes();
  }
  ModelLayer& layer = model.layers.emplace(number, std::move(shares.front())).first->second;
  std::move(shares.begin() + 1, shares.end(), std::back_inserter(layer.peers));
  return layer.peers.empty() ? absl::OkStatus() : JoinPeers(layer);
}

absl::Status InLayer(int64_t number, const absl::Status& status) {
  return {status.code(), absl::StrCat("layer ", number, ": ", status.message())};
}

absl::Status LoadLayers(const Checkpoint& checkpoint, const ModelOptions& options, Adopted adopted,
                        Model& model) {
  std::erase_if(
      adopted, [&](const auto& each) { return !IsPlanned(model.layout, each.first, each.second); });
  // All the memory first, in case another process takes some meanwhile.
  EXPERTD_RETURN_IF_ERROR(CreateCaches(checkpoint, options, model));
  std::set<const void*> filled;  // The memory of the adopted shares.
  for (const auto& [number, shares] : model.layout.shares) {
    const absl::Status made = CreateLayer(checkpoint, options, number, adopted, filled, model);
    if (!made.ok()) return InLayer(number, made);
  }

  LoadProgress progress = {.layers = std::ssize(model.layers), .bytes = model.bytes};
  if (options.progress) options.progress(progress);
  const auto fill_share = [&](int64_t number, ModelLayer& share) {
    const auto fill = [&] {
      return FillLayer(checkpoint, number, filled.contains(share.memory.data()), options.cancelled,
                       share);
    };
    progress.bytes_done += share.bytes();
    // Host pages are taken only as they are written, and clients may have had them since the plan.
    return share.host_bytes() > 0 ? TakeHostMemory("it", share.host_bytes(), fill) : fill();
  };
  for (auto& [number, layer] : model.layers) {
    absl::Status status = fill_share(number, layer);
    for (ModelLayer& peer : layer.peers) {
      if (status.ok()) status = fill_share(number, peer);
    }
    if (!status.ok()) return InLayer(number, status);
    ++progress.layers_done;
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
    checkpoint.set_rounding(std::bind_front(&ModelOptions::RoundingFor, options));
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
  if (absl::Status status = LoadLayers(checkpoint, options, std::move(opened.adopted), model);
      !status.ok()) {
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
