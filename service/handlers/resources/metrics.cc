#include <algorithm>
#include <iterator>

#include "service/handlers/handlers.h"
#include "service/handlers/readiness.h"
#include "service/observe/cache_metrics.h"

namespace expertd::service {
namespace {

std::vector<Sample> ReadGauges(const Daemon& daemon) {
  std::vector<Sample> gauges;
  const auto add = [&](const char* name, Labels labels, uint64_t value, const char* help) {
    gauges.push_back({name, std::move(labels), static_cast<double>(value), help});
  };
  add("expertd_info", {{"version", EXPERTD_VERSION}}, 1, "The daemon's version");
  for (const std::unique_ptr<Device>& device : daemon.devices) {
    const absl::StatusOr<uint64_t> free = device->FreeBytes();
    if (!free.ok()) continue;
    for (const auto& [state, bytes] :
         {std::pair{"free", *free}, {"total", device->info().total_bytes}}) {
      add("expertd_device_memory_bytes", {{"device", device->name()}, {"state", state}}, bytes,
          "The device's memory, whoever uses it");
    }
  }
  for (const ModelHold& each : daemon.models.List()) {
    add("expertd_model_bytes", {{"model", each->model.name}}, each->model.bytes,
        "Resident weights");
  }
  const Ledger& total = daemon.leases.total();
  for (size_t i = 0; i < kResources; ++i) {
    const auto resource = static_cast<Resource>(i);
    add("expertd_resource_used", {{"resource", NameOf(resource)}}, total.used(resource),
        "What all clients hold");
  }
  for (size_t i = 0; i < kResources; ++i) {
    const auto resource = static_cast<Resource>(i);
    if (total.limit(resource) == 0) continue;
    add("expertd_resource_limit", {{"resource", NameOf(resource)}}, total.limit(resource),
        "What all clients may hold");
  }
  return gauges;
}

std::vector<Sample> ReadCaches(const Daemon& daemon) {
  const std::vector<ModelHold> holds = daemon.models.List();
  std::vector<const Model*> models;
  models.reserve(holds.size());
  for (const ModelHold& each : holds) models.push_back(&each->model);
  return ReadCacheMetrics(models, /*label_models=*/daemon.loads_models || models.size() > 1);
}

}  // namespace

void WatchDaemon(Daemon& daemon) {
  daemon.metrics.Watch([&daemon] {
    std::vector<Sample> samples = ReadCaches(daemon);
    std::ranges::move(ReadGauges(daemon), std::back_inserter(samples));
    return samples;
  });
}

absl::Status Handle(const v1::GetMetricsRequest&, v1::GetMetricsResponse& response, Daemon& daemon,
                    Lease&) {
  for (const Sample& sample : daemon.metrics.Collect()) {
    v1::MetricSample& message = *response.add_samples();
    message.set_name(sample.name);
    message.mutable_labels()->insert(sample.labels.begin(), sample.labels.end());
    message.set_value(sample.value);
  }
  return absl::OkStatus();
}

}  // namespace expertd::service
