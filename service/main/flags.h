// The command line. docs/daemon.md describes the flags.

#ifndef EXPERTD_SERVICE_MAIN_FLAGS_H_
#define EXPERTD_SERVICE_MAIN_FLAGS_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "service/handlers/model_loader.h"
#include "service/main/devices.h"
#include "service/transport/grpc/server.h"

namespace expertd::service {

struct Flags {
  int parent_fd = -1;
  bool describe = false;
  bool routers_only = false;
  bool states_placement = false;  // A flag that decides it has been given.
  LoaderOptions models;
  WeightAccess::Scope map_weights = WeightAccess::Scope::kOff;
  DeviceFlags devices;
  QueueOptions queue;
  ListenOptions listen;
  ServerOptions server;
  std::optional<std::string> health_address;
  std::optional<std::string> metrics_address;
  LeaseLimits limits;
  std::optional<uint64_t> lease_inline_bytes;  // None to go by the memory that is free.
  uint64_t max_request_bytes = 0;
  int64_t max_call_tokens = 0;
  uint64_t max_call_scores = 0;
  uint64_t indexer_scratch_bytes = 0;
  std::chrono::seconds stop{};
  std::chrono::seconds stuck{};
};

// Also starts the log. After a failure, `parent_fd` is still right.
absl::Status ParseFlags(int argc, char** argv, Flags& flags);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_FLAGS_H_
