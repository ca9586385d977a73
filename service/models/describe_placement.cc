#include "service/models/describe_placement.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "kernels/abi/base/image.h"
#include "service/base/host_bandwidth.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/models/decode_rate.h"
#include "service/models/gpu_layer.h"

namespace expertd::service {
namespace {

absl::Status PlanOn(const Machine& machine, absl::Span<OpenedModel> models, ModelOptions options) {
  std::vector<Device*> devices;
  devices.reserve(machine.devices.size());
  for (const auto& device : machine.devices) devices.push_back(device.get());
  EXPERTD_RETURN_IF_ERROR(CheckBudgets(options.budgets, devices));
  options.cache_cpu = machine.cache_cpu;
  options.budgets_are_free = machine.stated;
  return PlanModels(models, devices, options);
}

// None if the host is another machine's, holds nothing, or has no room for the measurement.
std::optional<double> HostBandwidth(const Machine& machine, absl::Span<const OpenedModel> models) {
  if (machine.stated) return std::nullopt;
  for (const OpenedModel& model : models) {
    for (const auto& [device, claim] : model.layout.claims) {
      if (!device->is_host()) continue;
      const absl::StatusOr<double> measured = MeasureHostBandwidth(device->info().compute_units);
      return measured.ok() ? std::optional(std::round(*measured)) : std::nullopt;
    }
  }
  return std::nullopt;
}

Json DescribeDevices(const Layout& layout, const Machine& machine) {
  Json devices = Json::array();
  for (const auto& device : machine.devices) {
    Json layers = Json::array(), experts;  // A device has the same range of every layer.
    for (const auto& [number, shares] : layout.shares) {
      const auto share = std::ranges::find(shares, device.get(), &Layout::Share::device);
      if (share == shares.end()) continue;
      if (!layout.CacheOf(number, *device)) layers.push_back(number);
      if (shares.size() > 1)
        experts = {{"first", share->experts.first}, {"count", share->experts.count}};
    }
    const auto claimed = layout.claims.find(device.get());
    const Claim claim = claimed == layout.claims.end() ? Claim() : claimed->second;
    devices.push_back({{"name", device->name()},
                       {"layers", layers},
                       {"bytes", claim.weights},
                       {"workspace_bytes", claim.workspace}});
    if (!experts.is_null()) devices.back()["experts"] = experts;
  }
  return devices;
}

Json DescribeCaches(const OpenedModel& model, int64_t reserve_tokens) {
  const Checkpoint& checkpoint = *model.checkpoint;
  Json caches = Json::array();
  for (const Layout::Cache& cache : model.layout.caches) {
    const StoredLayer& first = checkpoint.layers().at(cache.layers.front());
    const ExpertdExpertsSpec spec = checkpoint.Spec(Checkpoint::Routed(first, cache.experts));
    BumpAllocator mailbox(nullptr);
    layer::LayOutMailbox(CacheShapeOf(checkpoint, first, cache.experts, reserve_tokens), mailbox);
    caches.push_back({{"device", cache.gpu->name()},
                      {"layers", cache.layers},
                      {"slots", cache.slots},
                      {"host_experts", spec.experts * std::ssize(cache.layers)},
                      {"expert_bytes", ImageBytes(spec)},
                      {"mailbox_bytes", mailbox.bytes()}});
  }
  return caches;
}

Json DescribeDecode(const OpenedModel& model, std::optional<int64_t> stream_tokens,
                    std::optional<double> host_bandwidth) {
  AssumedRates rates;
  rates.host_bytes_per_s = host_bandwidth.value_or(rates.host_bytes_per_s);
  const DecodeRate rate = PredictDecode(*model.checkpoint, model.layout, stream_tokens, rates);
  return {{"tokens_per_s", rate.tokens_per_s},
          {"gpu_bytes_per_token", std::llround(rate.gpu_bytes)},
          {"host_bytes_per_token", std::llround(rate.host_bytes)},
          {"assumptions",
           {{"hit_rates", rate.hit_rates},
            {"gpu_bytes_per_s", rates.gpu_bytes_per_s},
            {"link_bytes_per_s", rates.link_bytes_per_s},
            {"host_bytes_per_s", rates.host_bytes_per_s},
            {"host_is_measured", host_bandwidth.has_value()},
            {"layer_seconds", rates.layer_seconds}}}};
}

}  // namespace

std::vector<Json> DescribePlacements(absl::Span<OpenedModel> models, const ModelOptions& options,
                                     const absl::StatusOr<Machine>& machine) {
  const absl::Status planned = machine.ok() ? PlanOn(*machine, models, options) : machine.status();
  if (!planned.ok()) {
    const Json refusal = {{"fits", false}, {"refusal", std::string(planned.message())}};
    std::vector<Json> refusals(models.size(), refusal);
    return refusals;
  }
  const std::optional<double> host_bandwidth = HostBandwidth(*machine, models);
  std::vector<Json> placements;
  for (const OpenedModel& model : models) {
    placements.push_back(
        {{"fits", true},
         {"machine", machine->stated ? "stated" : "this"},
         {"devices", DescribeDevices(model.layout, *machine)},
         {"caches", DescribeCaches(model, options.reserve_tokens)},
         {"decode", DescribeDecode(model, options.stream_tokens, host_bandwidth)}});
  }
  return placements;
}

}  // namespace expertd::service
