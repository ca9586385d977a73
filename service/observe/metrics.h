// The daemon's Prometheus metrics. docs/daemon.md lists them.

#ifndef EXPERTD_SERVICE_OBSERVE_METRICS_H_
#define EXPERTD_SERVICE_OBSERVE_METRICS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "service/scheduler/job.h"

namespace expertd::service {

// No label's value comes from a client, but for the names of the models that it has had loaded.
using Labels = std::map<std::string, std::string>;

struct Sample {
  std::string name;
  Labels labels;
  double value = 0;
  const char* help = "";
};

// Safe to use from several threads, once Watch has been called.
class Metrics {
 public:
  // The series of one RPC's calls, by whichever door they come.
  class Op;

  Metrics();
  ~Metrics();

  // `name` is an RPC's, or its request's.
  Op& Of(absl::string_view name);
  void CountCall(Op& op, absl::StatusCode code);
  // For a call that reached `device`.
  void CountRun(Op& op, const std::string& device, const JobCost& cost, const Outcome& outcome);

  // For calls that a frontend has launched itself. Those that failed had a bad id.
  void CountMapped(Op& op, uint64_t calls, uint64_t tokens, uint64_t failures);
  // `tokens` has one for each of the layer's experts.
  void CountExperts(const ExpertdExperts* experts, absl::Span<const uint64_t> tokens,
                    uint64_t sampled_ids);

  // Counts the tokens of a layer's `count` experts. An empty `model` leaves that label out.
  void WatchExperts(const ExpertdExperts* experts, const std::string& model, int64_t layer,
                    int64_t count);
  void ForgetExperts(const ExpertdExperts* experts);
  // Samples that are read at each collection: counters if their names end in _total, and else
  // gauges. Those of one name come together.
  void Watch(std::function<std::vector<Sample>()> read);

  // A histogram is two samples, NAME_sum and NAME_count.
  std::vector<Sample> Collect() const;
  // All of them, in Prometheus's text format.
  std::string Text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_OBSERVE_METRICS_H_
