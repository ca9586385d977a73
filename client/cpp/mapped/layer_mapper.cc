#include "client/cpp/mapped/layer_mapper.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/base/interrupt.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/mapped/mapped_call.h"
#include "client/cpp/transport/connection.h"
#include "client/cpp/transport/mapping.h"
#include "client/cpp/wire/wire.h"
#include "common/local_sockets.h"
#include "expertd/v1/device.pb.h"
#include "expertd/v1/mapping.pb.h"
#include "kernels/layer/layer_memory.h"
#include "kernels/layer/module.h"

namespace expertd {
inline namespace api {
namespace {

absl::StatusOr<const ExpertdModule*> LoadCudaModule(const ClientOptions& options) {
  if (!options.module_dir.empty()) return LoadModule(options.module_dir, "cuda");
  const absl::StatusOr<const ExpertdModule*> beside = LoadModule(DefaultModuleDirectory(), "cuda");
  return absl::IsNotFound(beside.status()) ? LoadModule(EXPERTD_INSTALLED_MODULES, "cuda") : beside;
}

// How long it is of no use to ask the same daemon again.
absl::Duration LifeOf(const absl::Status& refusal) {
  if (absl::IsUnavailable(refusal) || absl::IsNotFound(refusal) || absl::IsCancelled(refusal) ||
      absl::IsDeadlineExceeded(refusal)) {
    return absl::ZeroDuration();
  }
  return absl::IsResourceExhausted(refusal) ? absl::Seconds(10) : absl::InfiniteDuration();
}

// A fingerprint is a checkpoint's, of which a daemon may hold any shard, in any dtype, and
// quantised while it was loaded or not.
bool IsSameShare(const ops::Layer& mapped, const std::string& description) {
  const std::optional<ops::Layer> other = layer::ReadLayerDescription(description);
  return other && other->first_expert == mapped.first_expert &&
         other->routed.spec.experts == mapped.routed.spec.experts &&
         other->routed.spec.dtype == mapped.routed.spec.dtype &&
         other->routed.spec.format == mapped.routed.spec.format;
}

}  // namespace

std::optional<absl::StatusOr<LayerMapper::Found>> LayerMapper::Recall(const Key& key) {
  const std::lock_guard lock(mutex_);
  if (closed_) return ClosedError();
  if (const auto known = indices_.find(key); known != indices_.end())
    return Found{layers_[known->second], known->second};
  if (std::string lease = connection_.lease(); lease != refused_lease_) {
    refusals_.clear();
    refused_lease_ = std::move(lease);
  }
  const auto known = refusals_.find(key);
  if (known == refusals_.end() || absl::Now() >= known->second.until) return std::nullopt;
  return known->second.reason;
}

absl::StatusOr<LayerMapper::Found> LayerMapper::Find(const LayerRef& named, int ordinal,
                                                     Timeout timeout) {
  const Shard shard = named.shard.value_or(Shard{0, 0});
  const Key key = {named.model, named.fingerprint, named.layer, shard.index, shard.count, ordinal};
  if (auto known = Recall(key)) return *std::move(known);
  const WaitLimit limit = {absl::Now() + timeout.value_or(connection_.options().timeout), closed_};
  std::unique_lock mapping(mapping_, std::defer_lock);
  while (!mapping.try_lock_until(absl::ToChronoTime(limit.SliceEnd())))
    EXPERTD_CLIENT_TRY(limit.Check());
  if (auto known = Recall(key)) return *std::move(known);
  absl::StatusOr<Found> found = Map(named, ordinal, timeout);
  const absl::Duration life = found.ok() ? absl::ZeroDuration() : LifeOf(found.status());
  if (life > absl::ZeroDuration()) ExplainOnce(found.status());
  const std::lock_guard lock(mutex_);
  if (found.ok()) indices_[key] = found->index;
  if (life > absl::ZeroDuration()) refusals_[key] = {found.status(), absl::Now() + life};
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
                                               connection_.LimitOf(timeout)));
  EXPERTD_CLIENT_TRY(StartReporter(redeemed.socket->get()));

  std::unique_lock lock(mutex_);
  const auto twin = std::ranges::find_if(layers_, [&](const auto& each) {
    return each->source().fingerprint == response.fingerprint() &&
           each->source().number == named.layer && each->gpu().context().ordinal() == ordinal &&
           IsSameShare(each->view(), response.description());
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
  if (closed_) return ClosedError();
  gpus_[ordinal] = gpu;
  layers_.push_back(layer);
  return Found{layer, std::ssize(layers_) - 1};
}

absl::Status LayerMapper::StartReporter(int ticket_socket) {
  const std::optional<ucred> daemon = PeerOf(ticket_socket);
  if (!daemon) return absl::ErrnoToStatus(errno, "cannot tell the daemon's user");
  const std::lock_guard lock(mutex_);
  if (closed_) return ClosedError();
  if (reporter_ != nullptr) return absl::OkStatus();
  auto reporter = std::make_unique<Reporter>(connection_, [this] { return layers(); }, daemon->uid);
  EXPERTD_CLIENT_TRY(reporter->Start());
  reporter_ = std::move(reporter);
  return absl::OkStatus();
}

void LayerMapper::ExplainOnce(const absl::Status& refusal) {
  // FAILED_PRECONDITION follows from settings and placement, and so was asked for. INVALID_ARGUMENT
  // is the call's own fault, which the daemon will report.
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
  const auto gpus = std::exchange(gpus_, {});
  std::unique_ptr<Reporter> reporter = std::move(reporter_);
  lock.unlock();
  for (const auto& [ordinal, gpu] : gpus) gpu->context().Synchronize().IgnoreError();
  reporter.reset();
  lock.lock();
  const MappedLayers unmapped = std::exchange(layers_, {});
  lock.unlock();
}

}  // namespace api
}  // namespace expertd
