// What `bench` calls, on tensors in the device's own memory.

#ifndef EXPERTD_CLIENT_CLI_WORKLOADS_H_
#define EXPERTD_CLIENT_CLI_WORKLOADS_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "expertd/client.h"

namespace expertd::cli {

// One client's calls. It borrows that client.
struct Workload {
  Region region;
  double bytes = 0;  // That a call must touch.
  std::function<Client::Result(int64_t turn, const CallOptions& options)> call;
};

// A health check: the least that an RPC costs.
Workload Empty(const Client& client);

struct RoutingShape {
  std::string device;
  int64_t tokens;
  int64_t experts;
  int64_t k;
};
absl::StatusOr<Workload> TopkSoftmax(const Client& client, const RoutingShape& shape);

// Each of the model's layers in turn, whole. `seed` picks the inputs and the first layer.
absl::StatusOr<Workload> LayersInTurn(const Client& client, const ModelInfo& model, int64_t tokens,
                                      uint32_t seed);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_WORKLOADS_H_
