// expertd: serves Mixture-of-Experts ops.

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/local_sockets.h"
#include "kernels/ops/limits.h"
#include "service/base/descriptors.h"
#include "service/base/host_memory.h"
#include "service/base/status.h"
#include "service/handlers/model_loader.h"
#include "service/handlers/readiness.h"
#include "service/main/flags.h"
#include "service/main/heap.h"
#include "service/main/lifetime.h"
#include "service/main/metrics_port.h"
#include "service/main/watchdog.h"
#include "service/observe/log.h"
#include "service/transport/ring/rings.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

absl::Status Describe(const Flags& flags) {
  if (flags.models.first.empty()) return absl::InvalidArgumentError("--describe needs --model");
  std::function<absl::StatusOr<Machine>()> open_machine;
  if (flags.states_placement)
    open_machine = [&] { return OpenMachine(flags.devices, flags.models.each.budgets); };
  EXPERTD_ASSIGN_OR_RETURN(
      const std::string json,
      flags.routers_only ? DescribeRouters(flags.models.first)
                         : DescribeModels(flags.models.first, flags.models.each, open_machine));
  std::cout << json << '\n';
  return absl::OkStatus();
}

// Mapped regions and rings get half of the descriptors, so that the rest is left for connections.
LeaseLimits WithDescriptorLimits(LeaseLimits limits) {
  limits.total.descriptors = DescriptorLimit() / 2;
  limits.each.descriptors = DescriptorLimit() / 4;
  return limits;
}

// Once the first models are loaded. It always has room for the largest request and its reply.
uint64_t DefaultInlineBytes() {
  return std::max<uint64_t>(AvailableHostBytes() / 4, 2 * ops::kMaxMessageBytes);
}

absl::Status StartDevices(Daemon& daemon, const Flags& flags, RingsByGpu& rings,
                          const OnFailure& on_lost) {
  EXPERTD_ASSIGN_OR_RETURN(daemon.devices, OpenDevices(flags.devices));
  // Each GPU's thread polls rings. The CPU's does the work itself, so it polls only if it is alone.
  for (const std::unique_ptr<Device>& device : daemon.devices) {
    if (device->is_host() && daemon.devices.size() > 1) continue;
    Rings& own = rings[device.get()];
    EXPERTD_RETURN_IF_ERROR(own.Open(&rings));
    if (daemon.rings == nullptr) daemon.rings = &own;
  }
  for (const std::unique_ptr<Device>& device : daemon.devices) {
    QueueOptions options = flags.queue;
    options.source = rings.contains(device.get()) ? &rings.at(device.get()) : nullptr;
    options.on_lost = on_lost;
    EXPERTD_ASSIGN_OR_RETURN(daemon.queues.emplace_back(), DeviceQueue::Start(*device, options));
  }
  return absl::OkStatus();
}

// Returns a failure to start. One that comes later is the lifetime's.
absl::Status Serve(const Flags& flags, Lifetime& lifetime) {
  EXPERTD_RETURN_IF_ERROR(lifetime.LimitStopTo(2 * flags.stop + std::chrono::seconds(5)));
  RaiseDescriptorLimit();
  EXPERTD_ASSIGN_OR_RETURN(std::vector<Endpoint> endpoints, Endpoint::Claim(flags.listen));
  Health health;
  if (flags.health_address) {
    EXPERTD_ASSIGN_OR_RETURN(const int port, health.Listen(*flags.health_address));
    spdlog::info("health on port {}", port);
  }
  const OnFailure fail = [&](const absl::Status& cause) {
    health.Advance(Health::State::kFailed);
    lifetime.Fail(cause);
  };

  RingsByGpu rings;
  Daemon daemon(WithDescriptorLimits(flags.limits));
  daemon.spin = std::chrono::duration_cast<std::chrono::microseconds>(flags.queue.spin);
  daemon.weight_access = {flags.map_weights, endpoints.front().group()};
  for (const Endpoint& endpoint : endpoints) {
    if (endpoint.local()) daemon.holder_folders.push_back(endpoint.path() + kHoldersSuffix);
  }
  daemon.rounding_of_handles =
      flags.models.each.RoundingFor(/*declared=*/EXPERTD_QUANTISES_NOTHING);
  daemon.max_request_bytes = flags.max_request_bytes;
  daemon.indexer_scratch_bytes = flags.indexer_scratch_bytes;
  for (Workers* workers : {&daemon.housekeeping, &daemon.loading, &daemon.watching})
    EXPERTD_RETURN_IF_ERROR(workers->Start());
  if (flags.models.root) EXPERTD_RETURN_IF_ERROR(daemon.managing.Start());
  EXPERTD_RETURN_IF_ERROR(StartDevices(daemon, flags, rings, fail));
  // Nothing can take a call back from a stuck device. Clients learn of the exit from their sockets.
  const auto on_stuck = [&](const absl::Status& cause) {
    fail(cause);
    LogFailure(cause);
    std::this_thread::sleep_for(std::chrono::seconds(1));
    std::_Exit(EXIT_FAILURE);
  };
  EXPERTD_ASSIGN_OR_RETURN(const std::jthread watchdog,
                           StartWatchdog(daemon, flags.stuck, on_stuck));
  // First, so that a broken device costs no load.
  EXPERTD_RETURN_IF_ERROR(ProbeDevices(daemon));
  LoaderOptions models = flags.models;
  models.each.cache_cpu = CacheCpuOpener(flags.devices, daemon.devices);
  ModelLoader loader(daemon, std::move(models));
  daemon.loader = &loader;
  daemon.loads_models = flags.models.root.has_value();
  const absl::Status loaded = loader.LoadFirst([&] { return lifetime.StopRequested(); });
  if (absl::IsCancelled(loaded)) return absl::OkStatus();
  EXPERTD_RETURN_IF_ERROR(loaded);

  KeepFreedPages();
  EXPERTD_ASSIGN_OR_RETURN(const std::jthread idle_watch, WatchIdleDevices(daemon, fail));
  daemon.memory_limits.emplace_back([&] {
    daemon.leases.LimitInlineBytes(flags.lease_inline_bytes.value_or(DefaultInlineBytes()));
  })();
  daemon.max_call_tokens = flags.max_call_tokens;
  daemon.max_call_scores = flags.max_call_scores;
  WatchDaemon(daemon);
  std::unique_ptr<MetricsPort> metrics_port;
  if (flags.metrics_address) {
    EXPERTD_ASSIGN_OR_RETURN(metrics_port,
                             MetricsPort::Start(*flags.metrics_address, daemon.metrics));
    spdlog::info("metrics on port {}", metrics_port->port());
  }
  EXPERTD_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server,
                           Server::Start(daemon, health, endpoints, flags.server));
  const std::string addresses = absl::StrJoin(server->addresses(), ",");
  spdlog::info("serving on {}", addresses);
  lifetime.TellParent("ready " + addresses);

  lifetime.WaitForStop();
  spdlog::info("stopping");
  server->Stop(flags.stop);
  return absl::OkStatus();
}

absl::Status Run(int argc, char** argv) {
  UseOneHeap();
  Flags flags;
  absl::Status status = ParseFlags(argc, argv, flags);
  // Without a lifetime, so that a signal ends it at once.
  if (status.ok() && flags.describe) return Describe(flags);
  Lifetime lifetime(flags.parent_fd);
  if (status.ok()) status = Serve(flags, lifetime);
  if (!status.ok()) lifetime.TellParent(absl::StrCat("error ", status.message()));
  status.Update(lifetime.failure());
  return status;
}

}  // namespace
}  // namespace expertd::service

int main(int argc, char** argv) {
  const absl::Status status = expertd::service::Run(argc, argv);
  if (!status.ok()) expertd::service::LogFailure(status);
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
