#include "service/observe/cache_metrics.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/abi/base/image.h"
#include "service/models/model.h"

namespace expertd::service {
namespace {

Labels With(Labels labels, const char* name, std::string value) {
  labels[name] = std::move(value);
  return labels;
}

void ReadCache(const ExpertCache& cache, const Labels& labels, std::vector<Sample>& samples) {
  const auto add = [&](const char* name, Labels own, double value, const char* help) {
    samples.push_back({name, std::move(own), value, help});
  };
  const ExpertCache::Options& options = cache.options();
  const CacheCounts counts = cache.Counts();
  add("expertd_cache_slots", labels, options.shape.slots, "Experts that the GPU has room for");
  add("expertd_cache_host_experts", labels, options.shape.experts * options.layers.size(),
      "Experts in host memory");
  add("expertd_cache_expert_bytes", labels, ImageBytes(options.spec), "The size of one expert");
  add("expertd_cache_copies_total", labels, counts.copies, "Experts copied to the GPU");
  add("expertd_cache_fetch_seconds", labels, counts.fetch_seconds,
      "The recent time to copy one expert to the GPU");
  add("expertd_cache_cpu_seconds", labels, counts.cpu_seconds,
      "The CPU's recent time for one expert and one token");
  for (const CacheCounts::Layer& layer : counts.layers) {
    const Labels of_layer = With(labels, "layer", absl::StrCat(layer.number));
    for (const auto& [outcome, experts] :
         {std::pair{"hit", layer.hits}, {"fetched", layer.fetched}, {"cpu", layer.on_cpu}}) {
      add("expertd_cache_experts_total", With(of_layer, "outcome", outcome), experts,
          "Experts that calls picked, once for each call");
    }
    // Absent experts have no series, so a scrape grows by the slots and not by the experts.
    const int64_t first = options.first_expert;
    for (int64_t expert = 0; expert < std::ssize(layer.held); ++expert) {
      if (!layer.held[expert]) continue;
      add("expertd_cache_held", With(of_layer, "expert", absl::StrCat(first + expert)), 1,
          "1 for each expert that has a slot");
    }
  }
}

}  // namespace

std::vector<Sample> ReadCacheMetrics(absl::Span<const Model* const> models, bool label_models) {
  std::vector<Sample> samples;
  for (const Model* const model : models) {
    Labels labels;
    if (label_models) labels["model"] = model->name;
    for (size_t index = 0; index < model->caches.size(); ++index) {
      if (model->caches.size() > 1) labels["cache"] = absl::StrCat(index);
      ReadCache(*model->caches[index], labels, samples);
    }
  }
  std::ranges::stable_sort(samples, {}, &Sample::name);
  return samples;
}

}  // namespace expertd::service
