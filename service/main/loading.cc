#include "service/main/loading.h"

#include <algorithm>
#include <vector>

#include "service/base/status.h"
#include "service/handlers/readiness.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

void LogLayout(const Model& model) {
  for (const Reservation& reservation : model.layout.reservations) {
    int64_t layers = 0;
    uint64_t bytes = 0;
    for (const auto& [number, layer] : model.layers) {
      if (&layer.device() != reservation.device || reservation.streaming) continue;
      ++layers;
      bytes += layer.bytes();
    }
    if (layers == 0) continue;
    spdlog::info("{}: {} layers in {} MiB, and {} MiB of workspace", reservation.device->name(),
                 layers, bytes >> 20, reservation.bytes >> 20);
  }
  if (const std::string& why = model.layout.why_not_streamed; !why.empty()) {
    spdlog::warn("only {} of the layers in host memory can be streamed through a GPU: {}",
                 model.layout.streamed.size(), why);
  }
}

absl::Status SettleStreaming(Daemon& daemon, Model& model, const Flags& flags) {
  if (model.layout.streamed.empty()) return absl::OkStatus();
  Device& gpu = model.layout.slots->device();
  std::optional<int64_t> tokens = flags.stream_tokens;
  if (!tokens) {
    EXPERTD_ASSIGN_OR_RETURN(tokens, MeasureStreaming(daemon, *model.layout.streamed.begin(),
                                                      flags.model_options.reserve_tokens));
  }
  if (tokens) {
    model.stream_tokens = *tokens;
    spdlog::info("{} layers are streamed through {} from {} tokens", model.layout.streamed.size(),
                 gpu.name(), *tokens);
    return absl::OkStatus();
  }
  spdlog::warn(
      "no layer is streamed through {}, as the CPU is faster up to --reserve_tokens; with "
      "--stream_tokens=off, the GPU has more room for layers",
      gpu.name());
  // This also waits until the queues have let go of the last call.
  for (const Reservation& each : model.layout.reservations) {
    EXPERTD_RETURN_IF_ERROR(daemon.QueueOf(*each.device, each.streaming)
                                .Reserve(each.streaming ? 0 : each.bytes, each.limit_unstreamed));
  }
  for (auto& [number, layer] : model.layers) layer.streamed.reset();
  model.layout.streamed.clear();
  model.layout.slots.reset();
  return absl::OkStatus();
}

}  // namespace

absl::Status Load(Daemon& daemon, const Flags& flags, const Lifetime& lifetime) {
  if (flags.model.empty()) return absl::OkStatus();
  ModelOptions options = flags.model_options;
  options.cancelled = [&] { return lifetime.StopRequested(); };
  options.progress = [&](const LoadProgress& progress) {
    spdlog::info("loaded {} of {} layers, {} of {} MiB", progress.layers_done, progress.layers,
                 progress.bytes_done >> 20, progress.bytes >> 20);
  };
  std::vector<Device*> devices(daemon.devices.size());
  std::ranges::transform(daemon.devices, devices.begin(), &std::unique_ptr<Device>::get);
  EXPERTD_ASSIGN_OR_RETURN(Model loaded, LoadModel(flags.model, devices, options));
  Model& model = daemon.model.emplace(std::move(loaded));
  for (const Reservation& each : model.layout.reservations) {
    EXPERTD_RETURN_IF_ERROR(
        daemon.QueueOf(*each.device, each.streaming).Reserve(each.bytes, each.limit));
  }
  LogLayout(model);
  return SettleStreaming(daemon, model, flags);
}

}  // namespace expertd::service
