// expertctl experts: how the experts are used, and how well the caches serve them.

#ifndef EXPERTD_CLIENT_CLI_EXPERTS_H_
#define EXPERTD_CLIENT_CLI_EXPERTS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "client/cli/base/output.h"
#include "expertd/client.h"

namespace expertd::cli {

// Counts are since a model's load, or over --interval.
struct ExpertUse {
  // What became of the experts that calls picked, each counted once for a call.
  struct Outcomes {
    double all() const { return hit + fetched + cpu; }

    double hit = 0;
    double fetched = 0;
    double cpu = 0;
  };
  struct Cache {
    int64_t slots = 0;
    int64_t host_experts = 0;
    int64_t expert_bytes = 0;
    int64_t copies = 0;
    Outcomes outcomes;
    // None until that side has had work: the daemon starts from guesses.
    std::optional<double> link_gb_per_s;
    std::optional<double> cpu_gb_per_s;
  };
  struct Expert {
    double tokens = 0;
    bool held = false;  // By a cache.
  };
  struct Layer {
    std::optional<int64_t> cache;  // None for a resident layer.
    Outcomes outcomes;
    double tokens = 0;  // Of all its experts.
    int64_t sampled = 0;
    std::map<int64_t, Expert> experts;
  };
  // A model's name, which is empty if the daemon can have only one, and a number within the model.
  using Place = std::pair<std::string, int64_t>;

  std::map<Place, Cache> caches;
  std::map<Place, Layer> layers;
};

// Of the layers that --model and --layer leave.
absl::StatusOr<ExpertUse> ReadExpertUse(const Client& client);

// With --layer, the text has a row for each expert.
void Print(Format format, const ExpertUse& use);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_EXPERTS_H_
