#include "client/cli/snapshot.h"

#include <vector>

#include "absl/flags/flag.h"
#include "absl/time/clock.h"

ABSL_FLAG(std::optional<absl::Duration>, interval, std::nullopt,
          "The time to count over. By default top takes 1s, and experts all since the load");

namespace expertd::cli {

absl::StatusOr<Snapshot> TakeSnapshot(const Client& client) {
  const absl::StatusOr<std::vector<MetricSample>> samples = client.GetMetrics();
  if (!samples.ok()) return samples.status();
  Snapshot now = {absl::Now()};
  for (const MetricSample& sample : *samples)
    now.metrics[sample.name][sample.labels] = sample.value;
  return now;
}

Series Increase(Snapshot& before, Snapshot& after, const std::string& name) {
  Series increase = after.metrics[name];
  for (auto& [labels, value] : increase) {
    if (const double earlier = before.metrics[name][labels]; earlier <= value) value -= earlier;
  }
  return increase;
}

absl::StatusOr<std::optional<absl::Duration>> ReadInterval() {
  const std::optional<absl::Duration> interval = absl::GetFlag(FLAGS_interval);
  if (interval && *interval < absl::Milliseconds(10)) {
    return absl::InvalidArgumentError("--interval is " + absl::FormatDuration(*interval) +
                                      ", but must be at least 10ms");
  }
  return interval;
}

}  // namespace expertd::cli
