#include "client/cli/experts.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/snapshot.h"

namespace expertd::cli {
namespace {

// 0 without that label, as for a model's only cache.
int64_t NumberOf(const Labels& labels, const char* name) {
  int64_t number = 0;
  return labels.contains(name) && absl::SimpleAtoi(labels.at(name), &number) ? number : 0;
}

ExpertUse::Place PlaceOf(const Labels& labels, const char* name) {
  return {labels.contains("model") ? labels.at("model") : "", NumberOf(labels, name)};
}

void AddOutcome(const Labels& labels, double experts, ExpertUse::Outcomes& outcomes) {
  const std::string& outcome = labels.at("outcome");
  if (outcome == "hit") outcomes.hit += experts;
  if (outcome == "fetched") outcomes.fetched += experts;
  if (outcome == "cpu") outcomes.cpu += experts;
}

void ReadLayers(Snapshot& before, Snapshot& after, ExpertUse& use) {
  for (const auto& [labels, tokens] : Increase(before, after, "expertd_expert_tokens_total")) {
    ExpertUse::Layer& layer = use.layers[PlaceOf(labels, "layer")];
    layer.experts[NumberOf(labels, "expert")].tokens = tokens;
    layer.tokens += tokens;
  }
  for (const auto& [labels, ids] : Increase(before, after, "expertd_expert_sampled_ids_total"))
    use.layers[PlaceOf(labels, "layer")].sampled = std::llround(ids);
  for (const auto& [labels, one] : after.metrics["expertd_cache_held"])
    use.layers[PlaceOf(labels, "layer")].experts[NumberOf(labels, "expert")].held = true;
  for (const auto& [labels, experts] : Increase(before, after, "expertd_cache_experts_total")) {
    ExpertUse::Layer& layer = use.layers[PlaceOf(labels, "layer")];
    layer.cache = NumberOf(labels, "cache");
    AddOutcome(labels, experts, layer.outcomes);
    AddOutcome(labels, experts, use.caches[PlaceOf(labels, "cache")].outcomes);
  }
}

void ReadCaches(Snapshot& before, Snapshot& after, ExpertUse& use) {
  std::map<ExpertUse::Place, ExpertUse::Outcomes> since_load;
  for (const auto& [labels, experts] : after.metrics["expertd_cache_experts_total"])
    AddOutcome(labels, experts, since_load[PlaceOf(labels, "cache")]);
  for (const auto& entry : Increase(before, after, "expertd_cache_copies_total")) {
    const auto now = [&](const std::string& name) {
      return after.metrics["expertd_cache_" + name][entry.first];
    };
    const ExpertUse::Place place = PlaceOf(entry.first, "cache");
    ExpertUse::Cache& cache = use.caches[place];
    cache.slots = std::llround(now("slots"));
    cache.host_experts = std::llround(now("host_experts"));
    cache.expert_bytes = std::llround(now("expert_bytes"));
    cache.copies = std::llround(entry.second);
    const double gigabytes = cache.expert_bytes / 1e9;
    if (now("copies_total") > 0) cache.link_gb_per_s = gigabytes / now("fetch_seconds");
    if (since_load[place].cpu > 0) cache.cpu_gb_per_s = gigabytes / now("cpu_seconds");
  }
}

absl::Status KeepChosen(const Client& client, ExpertUse& use) {
  if (const std::string model = absl::GetFlag(FLAGS_model); !model.empty()) {
    const absl::StatusOr<std::vector<ModelInfo>> models = client.ListModels();
    if (!models.ok()) return models.status();
    if (std::ranges::count(*models, model, &ModelInfo::name) == 0) {
      return absl::NotFoundError(
          absl::StrCat("the daemon has no model \"", absl::Utf8SafeCEscape(model), "\""));
    }
    const auto of_another = [&](const auto& entry) {
      return !entry.first.first.empty() && entry.first.first != model;
    };
    std::erase_if(use.caches, of_another);
    std::erase_if(use.layers, of_another);
  }
  if (const std::optional<int64_t> layer = absl::GetFlag(FLAGS_layer)) {
    std::erase_if(use.layers, [&](const auto& entry) { return entry.first.second != *layer; });
    if (use.layers.empty()) {
      return absl::NotFoundError(
          absl::StrCat("--layer is ", *layer, ", but no layer of that number has experts"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExpertUse> ReadExpertUse(const Client& client) {
  const absl::StatusOr<std::optional<absl::Duration>> interval = ReadInterval();
  if (!interval.ok()) return interval.status();
  absl::StatusOr<Snapshot> before = *interval ? TakeSnapshot(client) : Snapshot();
  if (!before.ok()) return before.status();
  absl::SleepFor(interval->value_or(absl::ZeroDuration()));
  absl::StatusOr<Snapshot> after = TakeSnapshot(client);
  if (!after.ok()) return after.status();
  ExpertUse use;
  ReadLayers(*before, *after, use);
  ReadCaches(*before, *after, use);
  if (absl::Status chosen = KeepChosen(client, use); !chosen.ok()) return chosen;
  return use;
}

}  // namespace expertd::cli
