// Graphs of the jobs that come again and again.

#ifndef EXPERTD_SERVICE_ENGINE_REPLAYS_H_
#define EXPERTD_SERVICE_ENGINE_REPLAYS_H_

#include <cstddef>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "service/device/device.h"
#include "service/scheduler/job.h"

namespace expertd::service {

// The host launches a decode layer's first kernels more slowly than a GPU runs them. A graph holds
// addresses, so it serves one job, alone in its batch, for as long as the workspace stays.
class Replays {
 public:
  struct Replay {
    std::weak_ptr<Job> job;
    Graph graph;  // Empty if it could not be made.
    size_t stages = 0;
  };

  // Null if the job has no graph.
  const Replay* Find(const std::shared_ptr<Job>& job) const;
  // Counts a launch without one, and calls `make` once the job has had enough.
  void Count(const std::shared_ptr<Job>& job, size_t stages, absl::FunctionRef<Graph()> make);
  // While no graph runs.
  void Clear() { replays_.clear(); }

 private:
  absl::flat_hash_map<const Job*, Replay> replays_;
  size_t counted_ = 0;  // Since the last look for jobs that have gone.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_ENGINE_REPLAYS_H_
