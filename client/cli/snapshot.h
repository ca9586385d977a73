// The daemon's metrics at one time, from which top and experts work.

#ifndef EXPERTD_CLIENT_CLI_SNAPSHOT_H_
#define EXPERTD_CLIENT_CLI_SNAPSHOT_H_

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "expertd/client.h"

namespace expertd::cli {

using Labels = std::map<std::string, std::string>;
using Series = std::map<Labels, double>;

struct Snapshot {
  absl::Time time;
  std::map<std::string, Series> metrics;
};

absl::StatusOr<Snapshot> TakeSnapshot(const Client& client);

// Of each series of a counter. One that has fallen has begun anew, by a restart or a load.
Series Increase(Snapshot& before, Snapshot& after, const std::string& name);

// --interval, if it is given.
absl::StatusOr<std::optional<absl::Duration>> ReadInterval();

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_SNAPSHOT_H_
