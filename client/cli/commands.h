// The commands that do more than list: each reads its own flags and returns plain data.

#ifndef EXPERTD_CLIENT_CLI_COMMANDS_H_
#define EXPERTD_CLIENT_CLI_COMMANDS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/declare.h"
#include "absl/status/statusor.h"
#include "expertd/client.h"

// Shared by route and bench.
ABSL_DECLARE_FLAG(int64_t, k);
ABSL_DECLARE_FLAG(std::string, device);
// Shared by experts and bench.
ABSL_DECLARE_FLAG(std::string, model);
ABSL_DECLARE_FLAG(std::optional<int64_t>, layer);

namespace expertd::cli {

inline constexpr int64_t kMaxTokens = 1 << 20;  // Of one call.

struct Routing {
  int64_t tokens = 0;
  int64_t k = 0;
  std::vector<int32_t> ids;    // [tokens, k]
  std::vector<float> weights;  // [tokens, k]
  CallReport report;
};

// Reads the files before it connects.
absl::StatusOr<Routing> RouteFile(const ClientOptions& options, const std::string& path);

struct Timing {
  std::string name;
  int64_t tokens = 0;
  int64_t clients = 0;
  int64_t calls = 0;  // That were timed, of all clients.
  double p50_us = 0;
  double p99_us = 0;
  double calls_per_s = 0;  // Of all clients.
  double gb_per_s = 0;     // The bytes that a call must touch, over p50.
  // Medians of the calls that asked for a report.
  double door_us = 0;
  double queued_us = 0;
  double device_us = 0;
  double batch_calls = 0;  // The mean.
  CallReport report;
};

// What `top` shows. Rates and means are over one interval.
struct Load {
  struct Device {
    std::string name;
    double busy = 0;  // The share of the time.
    double free_bytes = 0;
  };
  struct Op {
    std::string name;
    double calls_per_s = 0;
    double errors_per_s = 0;
    double tokens_per_s = 0;
    double queued_us = 0;
    double device_us = 0;
    double batch_calls = 0;
  };
  struct Layer {
    std::string model;  // Empty if the daemon can have only one.
    int64_t layer = 0;
    int64_t sampled = 0;   // The ids that the rest is estimated from.
    double imbalance = 0;  // The busiest expert's tokens over the mean.
    double noise = 0;      // The imbalance that even routing stays below, in a sample of this size.
    int64_t unused = 0;
    std::vector<int64_t> busiest;
  };

  std::vector<std::pair<std::string, double>> resources;
  std::vector<Device> devices;
  std::vector<Op> ops;
  std::vector<Layer> layers;  // Those whose imbalance is furthest above the noise first.
};

// Calls `show` after each interval, for as long as that returns true and --count allows.
absl::Status Top(const Client& client, const std::function<bool(const Load&)>& show);

// The timed clients connect with `options`. After a failure, `timings` has the rows before it.
absl::Status Bench(const Client& client, ClientOptions options, std::vector<Timing>& timings);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_COMMANDS_H_
