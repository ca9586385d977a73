// expertctl top: the daemon's load, from the change in its metrics.

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/snapshot.h"

ABSL_FLAG(uint32_t, count, 0, "How many updates to print; 0 for no end");

namespace expertd::cli {
namespace {

// Experts are sampled, so their balance needs longer than an interval.
constexpr absl::Duration kBalanceWindow = absl::Minutes(1);

std::vector<Load::Op> Ops(Snapshot& before, Snapshot& after, double seconds) {
  std::map<std::string, double> errors;
  for (const auto& [labels, count] : Increase(before, after, "expertd_errors_total")) {
    errors[labels.at("op")] += count;
  }
  std::vector<Load::Op> ops;
  for (const auto& entry : Increase(before, after, "expertd_calls_total")) {
    const std::string& op = entry.first.at("op");
    if (entry.second == 0 || op == "GetMetrics") continue;
    const auto of = [&](const std::string& name) {
      return Increase(before, after, name)[entry.first];
    };
    const auto mean = [&](const std::string& name) {
      return of(name + "_sum") / std::max(of(name + "_count"), 1.0);
    };
    ops.push_back({op, entry.second / seconds, errors[op] / seconds,
                   of("expertd_tokens_total") / seconds, 1e6 * mean("expertd_queue_seconds"),
                   1e6 * mean("expertd_device_seconds"), mean("expertd_batch_calls")});
  }
  return ops;
}

// If each of `ids` picks one of the experts at random, the busiest has more than this times the
// mean less than once in 1000 samples, by Bernstein's inequality.
double Noise(double ids, double experts) {
  const double mean = ids / experts, surprise = std::log(1000 * experts);
  return 1 + (surprise / 3 + std::sqrt(surprise * surprise / 9 + 2 * surprise * mean)) / mean;
}

std::vector<Load::Layer> Balance(Snapshot& before, Snapshot& after) {
  // Minus tokens, and expert; by model and layer.
  std::map<std::pair<std::string, int64_t>, std::vector<std::pair<double, int64_t>>> by_layer;
  for (const auto& [labels, tokens] : Increase(before, after, "expertd_expert_tokens_total")) {
    int64_t layer = 0, expert = 0;
    if (absl::SimpleAtoi(labels.at("layer"), &layer) &&
        absl::SimpleAtoi(labels.at("expert"), &expert)) {
      const std::string model = labels.contains("model") ? labels.at("model") : "";
      by_layer[{model, layer}].emplace_back(-tokens, expert);
    }
  }
  Series sampled = Increase(before, after, "expertd_expert_sampled_ids_total");
  std::vector<Load::Layer> layers;
  for (auto& [place, experts] : by_layer) {
    std::ranges::sort(experts);
    Load::Layer layer = {.model = place.first, .layer = place.second};
    double sum = 0;
    for (const auto& [tokens, expert] : experts) {
      sum += tokens;
      layer.unused += tokens == 0;
      if (tokens != 0 && layer.busiest.size() < 4) layer.busiest.push_back(expert);
    }
    Labels labels = {{"layer", std::to_string(layer.layer)}};
    if (!layer.model.empty()) labels["model"] = layer.model;
    layer.sampled = std::llround(sampled[labels]);
    if (sum == 0 || layer.sampled == 0) continue;
    layer.noise = Noise(layer.sampled, experts.size());
    layer.imbalance = experts.front().first * experts.size() / sum;
    layers.push_back(std::move(layer));
  }
  std::ranges::stable_sort(layers, std::greater(),
                           [](const Load::Layer& layer) { return layer.imbalance - layer.noise; });
  return layers;
}

Load Compare(Snapshot& long_ago, Snapshot& before, Snapshot& after) {
  const double seconds = absl::ToDoubleSeconds(after.time - before.time);
  Load load = {.ops = Ops(before, after, seconds), .layers = Balance(long_ago, after)};
  for (const auto& [labels, used] : after.metrics["expertd_resource_used"]) {
    load.resources.emplace_back(labels.at("resource"), used);
  }
  for (const auto& [labels, busy] : Increase(before, after, "expertd_device_busy_seconds_total")) {
    const std::string& name = labels.at("device");
    load.devices.push_back(
        {name, busy / seconds,
         after.metrics["expertd_device_memory_bytes"][{{"device", name}, {"state", "free"}}]});
  }
  return load;
}

}  // namespace

absl::Status Top(const Client& client, const std::function<bool(const Load&)>& show) {
  const absl::StatusOr<std::optional<absl::Duration>> interval = ReadInterval();
  if (!interval.ok()) return interval.status();
  // Until a window has passed, the balance is that since the daemon started.
  std::deque<Snapshot> marks = {{absl::Now() - kBalanceWindow / 2}};
  Snapshot before;
  for (uint32_t shown = 0;; ++shown) {
    absl::StatusOr<Snapshot> taken = TakeSnapshot(client);
    if (!taken.ok()) return taken.status();
    Snapshot& now = *taken;
    if (now.time - marks.back().time >= kBalanceWindow / 2) marks.push_back(now);
    if (marks.size() > 3) marks.pop_front();
    if (shown > 0 &&
        (!show(Compare(marks.front(), before, now)) || shown == absl::GetFlag(FLAGS_count))) {
      return absl::OkStatus();
    }
    before = std::move(now);
    absl::SleepFor(interval->value_or(absl::Seconds(1)));
  }
}

}  // namespace expertd::cli
