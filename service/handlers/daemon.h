// What every call shares.

#ifndef EXPERTD_SERVICE_HANDLERS_DAEMON_H_
#define EXPERTD_SERVICE_HANDLERS_DAEMON_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "service/base/quoted.h"
#include "service/base/workers.h"
#include "service/device/device.h"
#include "service/engine/queue.h"
#include "service/memory/leases.h"
#include "service/memory/lingering_pages.h"
#include "service/memory/region.h"
#include "service/memory/tickets.h"
#include "service/memory/weight_access.h"
#include "service/models/model_set.h"
#include "service/observe/metrics.h"

namespace expertd::service {

class ModelLoader;
class Rings;

// Filled in before the first call. A member may use those above it until it is destroyed.
struct Daemon {
  explicit Daemon(const LeaseLimits& limits) : leases(limits, housekeeping) {}

  // For a call that has been counted in `in_flight`.
  absl::Status CheckServing() const;
  absl::Status CheckMessageSize(uint64_t bytes) const;
  absl::Status CheckTokens(int64_t tokens) const;
  absl::Status CheckScores(uint64_t scores) const;
  // An empty name is the first device's.
  absl::StatusOr<Device*> FindDevice(absl::string_view name) const;
  DeviceQueue& QueueOf(const Device& device) const;

  uint64_t indexer_scratch_bytes = 0;
  uint64_t max_request_bytes = 0;
  int64_t max_call_tokens = 0;
  uint64_t max_call_scores = 0;
  std::chrono::microseconds spin{};
  ops::Rounding rounding_of_handles;  // Of the experts that clients load.
  WeightAccess weight_access;
  std::vector<std::string> holder_folders;  // Where frontends offer the weights that they map.
  std::atomic<bool> stopping = false;
  std::atomic<bool> out_of_patience = false;  // The stop waits no longer for calls in flight.
  std::atomic<int64_t> in_flight = 0;         // Calls whose reply has not left.
  Metrics metrics;
  Rings* rings = nullptr;         // Where new ones start. They outlive the daemon.
  ModelLoader* loader = nullptr;  // It outlives every call.
  bool loads_models = false;      // While it serves.
  // Each sizes a limit by the host memory that is free. They run again after each load and unload.
  std::vector<std::function<void()>> memory_limits;
  std::vector<std::unique_ptr<Device>> devices;
  ModelSet models;
  Tickets tickets;
  LingeringPages lingering_pages;
  Workers housekeeping{{.threads = 32, .threads_per_client = 8}};
  // Apart, so that loads cannot take every thread.
  Workers loading{{.threads = 4, .threads_per_client = 3}};
  // For loads and unloads of models, which may wait for minutes. Started only with --model_root.
  Workers managing{{.threads = 16, .threads_per_client = 16}};
  Workers watching{{.threads = 1, .threads_per_client = 1}};
  std::vector<std::unique_ptr<DeviceQueue>> queues;
  Leases leases;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_DAEMON_H_
