// What expertctl experts prints.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <span>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/experts.h"

namespace expertd::cli {
namespace {

using Cells = std::vector<std::string>;
using RankedExpert = std::pair<int64_t, ExpertUse::Expert>;

std::optional<double> ShareOf(double part, double whole) {
  return whole > 0 ? std::optional(part / whole) : std::nullopt;
}

Json OrNull(std::optional<double> value) { return value ? Json(*value) : Json(); }

std::string Tenths(std::optional<double> value, double factor = 1) {
  return value ? absl::StrFormat("%.1f", factor * *value) : "-";
}

std::string Percent(double part, double whole) { return Tenths(ShareOf(part, whole), 100); }

// The busiest first.
std::vector<RankedExpert> Ranked(const ExpertUse::Layer& layer) {
  std::vector<RankedExpert> ranked(layer.experts.begin(), layer.experts.end());
  std::ranges::stable_sort(ranked, std::greater(),
                           [](const RankedExpert& each) { return each.second.tokens; });
  return ranked;
}

Json StartObject(const ExpertUse::Place& place, const char* key) {
  Json json = Json::object();
  if (!place.first.empty()) json["model"] = place.first;
  json[key] = place.second;
  return json;
}

Json OutcomesJson(const ExpertUse::Outcomes& outcomes) {
  return {{"hit", std::llround(outcomes.hit)},
          {"fetched", std::llround(outcomes.fetched)},
          {"cpu", std::llround(outcomes.cpu)},
          {"hit_rate", OrNull(ShareOf(outcomes.hit, outcomes.all()))}};
}

Json UseJson(const ExpertUse& use) {
  Json caches = Json::array(), layers = Json::array();
  for (const auto& [place, cache] : use.caches) {
    Json& json = caches.emplace_back(StartObject(place, "cache"));
    json.update({{"slots", cache.slots},
                 {"host_experts", cache.host_experts},
                 {"expert_bytes", cache.expert_bytes},
                 {"copies", cache.copies},
                 {"link_gb_per_s", OrNull(cache.link_gb_per_s)},
                 {"cpu_gb_per_s", OrNull(cache.cpu_gb_per_s)}});
    json.update(OutcomesJson(cache.outcomes));
  }
  for (const auto& [place, layer] : use.layers) {
    Json& json = layers.emplace_back(StartObject(place, "layer"));
    json["cache"] = layer.cache ? Json(*layer.cache) : Json();
    if (layer.cache) json.update(OutcomesJson(layer.outcomes));
    json["sampled"] = layer.sampled;
    Json& experts = json["experts"] = Json::array();
    for (const auto& [id, expert] : layer.experts) {
      experts.push_back({{"expert", id},
                         {"tokens", std::llround(expert.tokens)},
                         {"share", OrNull(ShareOf(expert.tokens, layer.tokens))},
                         {"cached", expert.held}});
    }
  }
  return {{"caches", caches}, {"layers", layers}};
}

// The first column names the model. It goes if the daemon can have only one.
void PrintByModel(Table table) {
  if (table.size() == 1) return;
  if (table.back().front().empty()) {
    for (Cells& row : table) row.erase(row.begin());
  }
  PrintTable(std::move(table));
}

Table CacheTable(const ExpertUse& use) {
  Table table = {{"MODEL", "CACHE", "SLOTS", "EXPERTS", "GiB", "HIT %", "FETCHED %", "CPU %",
                  "COPIES", "LINK GB/s", "CPU GB/s"}};
  for (const auto& [place, cache] : use.caches) {
    const ExpertUse::Outcomes& counts = cache.outcomes;
    table.push_back({place.first, absl::StrCat(place.second), absl::StrCat(cache.slots),
                     absl::StrCat(cache.host_experts), GiB(cache.slots * cache.expert_bytes),
                     Percent(counts.hit, counts.all()), Percent(counts.fetched, counts.all()),
                     Percent(counts.cpu, counts.all()), absl::StrCat(cache.copies),
                     Tenths(cache.link_gb_per_s), Tenths(cache.cpu_gb_per_s)});
  }
  return table;
}

Table LayerTable(const ExpertUse& use) {
  constexpr size_t kBusiestShown = 4;
  Table table = {{"MODEL", "LAYER", "CACHED", "HIT %", "FETCHED %", "CPU %", "SAMPLED",
                  "TOP QUARTER %", "BUSIEST EXPERTS"}};
  for (const auto& [place, layer] : use.layers) {
    const std::vector<RankedExpert> ranked = Ranked(layer);
    int64_t held = 0;
    double top_quarter = 0;
    Cells busiest;
    for (size_t rank = 0; rank < ranked.size(); ++rank) {
      const auto& [id, expert] = ranked[rank];
      held += expert.held;
      if (4 * rank < ranked.size()) top_quarter += expert.tokens;
      if (rank >= kBusiestShown || expert.tokens == 0) continue;
      busiest.push_back(
          absl::StrCat(id, expert.held ? "*" : "", ":", Percent(expert.tokens, layer.tokens), "%"));
    }
    const ExpertUse::Outcomes& counts = layer.outcomes;
    table.push_back(
        {place.first, absl::StrCat(place.second), layer.cache ? absl::StrCat(held) : "resident",
         Percent(counts.hit, counts.all()), Percent(counts.fetched, counts.all()),
         Percent(counts.cpu, counts.all()), absl::StrCat(layer.sampled),
         Percent(top_quarter, layer.tokens), busiest.empty() ? "-" : absl::StrJoin(busiest, " ")});
  }
  if (use.caches.empty()) {  // The four columns from CACHED on would say nothing.
    for (Cells& row : table) row.erase(row.begin() + 2, row.begin() + 6);
  }
  return table;
}

Table ExpertTable(const ExpertUse& use) {
  Table table = {{"MODEL", "EXPERT", "TOKENS", "SHARE %", "CACHED"}};
  for (const auto& [place, layer] : use.layers) {
    for (const auto& [id, expert] : Ranked(layer)) {
      const char* const held = expert.held ? "yes" : "no";
      table.push_back({place.first, absl::StrCat(id), absl::StrCat(std::llround(expert.tokens)),
                       Percent(expert.tokens, layer.tokens), layer.cache ? held : "-"});
    }
  }
  return table;
}

}  // namespace

void Print(Format format, const ExpertUse& use) {
  if (format == Format::kJson) return PrintJson(UseJson(use));
  if (use.layers.empty()) std::puts("the daemon has no model");
  PrintByModel(CacheTable(use));
  if (!use.caches.empty()) std::puts("");
  PrintByModel(LayerTable(use));
  if (!absl::GetFlag(FLAGS_layer)) return;
  std::puts("");
  PrintByModel(ExpertTable(use));
}

}  // namespace expertd::cli
