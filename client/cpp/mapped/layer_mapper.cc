#include "client/cpp/mapped/layer_mapper.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/mapped/mapped_call.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/mapping.h"
#include "client/cpp/wire/wire.h"
#include "common/local_sockets.h"
#include "expertd/v1/device.pb.h"
#include "expertd/v1/mapping.pb.h"
#include "kernels/layer/module.h"

namespace expertd {
inline namespace api {
namespace {

absl::StatusOr<const ExpertdModule*> LoadCudaModule(const ClientOptions& options) {
  if (!options.module_dir.empty()) return LoadModule(options.module_dir, "cuda");
  const absl::StatusOr<const ExpertdModule*> beside = LoadModule(DefaultModuleDirectory(), "cuda");
  return absl::IsNotFound(beside.status()) ? LoadModule(EXPERTD_INSTALLED_MODULES, "cuda") : beside;
}

// Whether asking the same daemon again could give another answer.
bool IsPassing(const absl::Status& refusal) {
  return absl::IsUnavailable(refusal) || absl::IsNotFound(refusal) || absl::IsCancelled(refusal) ||
         absl::IsDeadlineExceeded(refusal) || absl::IsResourceExhausted(refusal);
}

}  // namespace

absl::StatusOr<LayerMapper::Found> LayerMapper::Find(const LayerRef& named, int ordinal,
                                                     Timeout timeout) {
  const Shard shard = named.shard.value_or(Shard{0, 0});
  const Key key = {named.model, named.fingerprint, named.layer, shard.index, shard.count, ordinal};
  const auto recall = [&]() -> std::optional<absl::StatusOr<Found>> {
    const std::lock_guard lock(mutex_);
    if (closed_) return ClosedError();
    if (const auto known = indices_.find(key); known != indices_.end())
      return Found{layers_[known->second], known->second};
    if (std::string lease = connection_.lease(); lease != refused_lease_) {
      refusals_.clear();
      refused_lease_ = std::move(lease);
    }
    if (const auto known = refusals_.find(key); known != refusals_.end()) return known->second;
    return std::nullopt;
  };
  if (auto known = recall()) return *std::move(known);
  const std::lock_guard mapping(mapping_);
  if (auto known = recall()) return *std::move(known);
  absl::StatusOr<Found> found = Map(named, ordinal, timeout);
  const bool refused = !found.ok() && !IsPassing(found.status());
  if (refused) ExplainOnce(found.status());
  const std::lock_guard lock(mutex_);
  if (found.ok()) indices_[key] = found->index;
  if (refused) refusals_[key] = found.status();
  return found;
}

absl::StatusOr<MappedGpu::Identity> LayerMapper::FindGpu(const CudaContext& context,
                                                         Timeout timeout) const {
  v1::ListDevicesResponse listed;
  EXPERTD_CLIENT_TRY(
      CallDaemon(&connection_, "ListDevices", v1::ListDevicesRequest(), &listed, timeout));
  for (const v1::Device& device : listed.devices()) {
    const auto ordinal = LocalCudaOrdinal({.name = device.name(), .uuid = device.uuid()});
    if (!ordinal.ok() || *ordinal != context.ordinal()) continue;
    if (connection_.options().launch == LaunchMode::kAuto && !device.time_sliced() &&
        context.UnderMps().value_or(false)) {
      return absl::FailedPreconditionError("under MPS, calls are served so that they can merge");
    }
    return MappedGpu::Identity{device.name(), device.uuid(), device.isa()};
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the daemon has not opened this process's GPU ", context.ordinal()));
}

absl::StatusOr<LayerMapper::Found> LayerMapper::Map(const LayerRef& named, int ordinal,
                                                    Timeout timeout) {
  if (!connection_.orders_streams())
    return absl::FailedPreconditionError("that needs a lease, on one daemon's Unix socket");
  std::shared_ptr<const CudaContext> context;
  EXPERTD_CLIENT_ASSIGN(context, CudaContext::Retain(ordinal));
  MappedGpu::Identity identity;
  EXPERTD_CLIENT_ASSIGN(identity, FindGpu(*context, timeout));

  // Asked even without a module, since that matters only if the daemon has no other objection.
  const absl::StatusOr<const ExpertdModule*> module = LoadCudaModule(connection_.options());
  v1::MapLayerRequest request;
  Encode(named, request.mutable_layer());
  request.set_gpu_uuid(identity.uuid);
  if (module.ok() && (*module)->sharing != nullptr) request.set_module_build(BuildIdOf(**module));
  v1::MapLayerResponse response;
  const absl::Status asked = CallDaemon(&connection_, "MapLayer", request, &response, timeout);
  if (!module.ok() && (asked.ok() || absl::IsUnimplemented(asked)))
    return absl::UnimplementedError(module.status().message());
  EXPERTD_CLIENT_TRY(asked);
  Redeemed redeemed;
  EXPERTD_CLIENT_ASSIGN(redeemed, RedeemTicket(connection_.socket_path(), response.ticket(),
                                               timeout.value_or(connection_.options().timeout)));
  EXPERTD_CLIENT_TRY(StartReporter(redeemed.socket->get()));

  std::unique_lock lock(mutex_);
  const auto twin = std::ranges::find_if(layers_, [&](const auto& each) {
    return each->source().fingerprint == response.fingerprint() &&
           each->source().number == named.layer && each->gpu().context().ordinal() == ordinal;
  });
  if (twin != layers_.end()) return Found{*twin, twin - layers_.begin()};  // By another name.
  std::shared_ptr<MappedGpu> gpu = gpus_.contains(ordinal) ? gpus_[ordinal] : nullptr;
  lock.unlock();
  if (gpu == nullptr) {
    EXPERTD_CLIENT_ASSIGN(gpu, MappedGpu::Open(context, **module, std::move(identity)));
  }
  MappedLayer::Source source = {response.fingerprint(), named.layer, std::move(redeemed.memory),
                                response.bytes()};
  std::shared_ptr<const MappedLayer> layer;
  EXPERTD_CLIENT_ASSIGN(layer, MappedLayer::Map(gpu, std::move(source), response.description()));
  lock.lock();
  gpus_[ordinal] = gpu;
  layers_.push_back(layer);
  return Found{layer, std::ssize(layers_) - 1};
}

absl::Status LayerMapper::StartReporter(int ticket_socket) {
  if (const std::lock_guard lock(mutex_); closed_) return ClosedError();  // By a signal handler.
  if (reporter_ != nullptr) return absl::OkStatus();
  const std::optional<ucred> daemon = PeerOf(ticket_socket);
  if (!daemon) return absl::ErrnoToStatus(errno, "cannot tell the daemon's user");
  absl::StatusOr<std::unique_ptr<Holder>> holder =
      Holder::Listen(connection_.socket_path(), daemon->uid);
  if (!holder.ok()) {
    std::fprintf(stderr,
                 "expertd: warning: a daemon that restarts cannot adopt the weights that this "
                 "process maps, and needs room for a second copy: %s\n",
                 std::string(holder.status().message()).c_str());
  }
  auto reporter = std::make_unique<Reporter>(
      connection_, [this] { return layers(); }, std::move(holder).value_or(nullptr));
  EXPERTD_CLIENT_TRY(reporter->Start());
  reporter_ = std::move(reporter);
  return absl::OkStatus();
}

void LayerMapper::ExplainOnce(const absl::Status& refusal) {
  // The first code is that of settings and of placement, and the second of the call's own faults.
  if (absl::IsFailedPrecondition(refusal) || absl::IsInvalidArgument(refusal) ||
      connection_.options().launch == LaunchMode::kMapped || std::exchange(explained_, true)) {
    return;
  }
  std::fprintf(stderr, "expertd: warning: calls are served, which is slower than mapped: %s\n",
               std::string(refusal.message()).c_str());
}

MappedLayers LayerMapper::layers() const {
  const std::lock_guard lock(mutex_);
  return layers_;
}

bool LayerMapper::has_failure() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(gpus_, [](const auto& each) { return each.second->has_failure(); });
}

absl::Status LayerMapper::TakeFailure() {
  const std::lock_guard lock(mutex_);
  absl::Status first;
  for (const auto& [ordinal, gpu] : gpus_) {
    if (const auto failure = gpu->TakeFailure()) first.Update(DescribeFailure(*failure, layers_));
  }
  return first;
}

void LayerMapper::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  lock.unlock();
  const std::lock_guard mapping(mapping_);
  lock.lock();
  const auto gpus = std::exchange(gpus_, {});
  lock.unlock();
  for (const auto& [ordinal, gpu] : gpus) gpu->context().Synchronize().IgnoreError();
  reporter_.reset();
  lock.lock();
  const MappedLayers unmapped = std::exchange(layers_, {});
  lock.unlock();
}

}  // namespace api
}  // namespace expertd
