#include "client/cpp/mapped/layer_mapper.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/base/interrupt.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/mapped/mapped_call.h"
#include "client/cpp/mapped/mapped_indexer.h"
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
// quantised while it was loaded or not. A cache and its callers must also agree on batch
// invariance, which sets the rounds of a call.
bool IsSameShare(const ops::Layer& a, const ops::Layer& b) {
  const auto share = [](const ops::Layer& layer) {
    const ExpertdExpertsSpec& spec = layer.routed.spec;
    return std::tuple(layer.first_expert, spec.experts, spec.dtype, spec.format,
                      layer.routed.cached,
                      layer.routed.cached && layer.routed.rounding.batch_invariant);
  };
  return share(a) == share(b);
}

bool IsSameShare(const ops::Layer& mapped, const std::string& description) {
  const std::optional<ops::Layer> other = layer::ReadLayerDescription(description);
  return other && IsSameShare(mapped, *other);
}

}  // namespace

std::optional<absl::StatusOr<LayerMapper::Found>> LayerMapper::Recall(const Key& key) {
  const std::lock_guard lock(mutex_);
  if (closed_) return ClosedError();
  if (const auto known = indices_.find(key); known != indices_.end()) {
    Found found = {layers_[known->second], known->second, LinkOf(*layers_[known->second])};
    if (found.cache != nullptr || !found.layer->view().routed.cached) return found;
  }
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
  std::unique_lock lock(mutex_);
  const auto mapped = indices_.find(key);
  absl::StatusOr<Found> found = Found{};
  if (mapped != indices_.end()) found = Found{layers_[mapped->second], mapped->second};
  lock.unlock();
  if (found->layer == nullptr) found = Map(named, ordinal, timeout);
  if (found.ok() && found->layer->view().routed.cached) {
    absl::StatusOr<std::shared_ptr<CacheLink>> cache = OpenCache(named, *found->layer, timeout);
    if (cache.ok()) {
      found->cache = *std::move(cache);
    } else {
      found = cache.status();
    }
  }
  const absl::Duration life = found.ok() ? absl::ZeroDuration() : LifeOf(found.status());
  if (life > absl::ZeroDuration()) ExplainOnce(found.status());
  lock.lock();
  if (found.ok()) indices_[key] = found->index;
  if (life > absl::ZeroDuration()) refusals_[key] = {found.status(), absl::Now() + life};
  return found;
}

absl::StatusOr<MappedGpu::Identity> LayerMapper::FindGpu(const CudaContext& context,
                                                         Timeout timeout, bool& could_merge) const {
  v1::ListDevicesResponse listed;
  EXPERTD_CLIENT_TRY(
      CallDaemon(&connection_, "ListDevices", v1::ListDevicesRequest(), &listed, timeout));
  for (const v1::Device& device : listed.devices()) {
    const auto ordinal = LocalCudaOrdinal({.name = device.name(), .uuid = device.uuid()});
    if (!ordinal.ok() || *ordinal != context.ordinal()) continue;
    could_merge = !device.time_sliced() && context.UnderMps().value_or(false);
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
  bool could_merge = false;
  EXPERTD_CLIENT_ASSIGN(identity, FindGpu(*context, timeout, could_merge));

  // Asked even without a module, since that matters only if the daemon has no other objection.
  const absl::StatusOr<const ExpertdModule*> module = LoadCudaModule(connection_.options());
  v1::MapLayerRequest request;
  Encode(named, request.mutable_layer());
  request.set_gpu_uuid(identity.uuid);
  request.set_only_if_cached(could_merge && connection_.options().launch == LaunchMode::kAuto);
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

absl::StatusOr<std::shared_ptr<MappedGpu>> LayerMapper::OpenGpu(int ordinal, Timeout timeout) {
  const auto opened = [&]() -> std::shared_ptr<MappedGpu> {
    const std::lock_guard lock(mutex_);
    return gpus_.contains(ordinal) ? gpus_[ordinal] : nullptr;
  };
  if (std::shared_ptr<MappedGpu> gpu = opened()) return gpu;
  const WaitLimit limit = {absl::Now() + timeout.value_or(connection_.options().timeout), closed_};
  std::unique_lock mapping(mapping_, std::defer_lock);
  while (!mapping.try_lock_until(absl::ToChronoTime(limit.SliceEnd())))
    EXPERTD_CLIENT_TRY(limit.Check());
  if (std::shared_ptr<MappedGpu> gpu = opened()) return gpu;
  std::shared_ptr<const CudaContext> context;
  EXPERTD_CLIENT_ASSIGN(context, CudaContext::Retain(ordinal));
  MappedGpu::Identity identity;
  bool could_merge = false;
  EXPERTD_CLIENT_ASSIGN(identity, FindGpu(*context, timeout, could_merge));
  const absl::StatusOr<const ExpertdModule*> module = LoadCudaModule(connection_.options());
  if (!module.ok()) return absl::UnimplementedError(module.status().message());
  if ((*module)->sharing == nullptr)
    return absl::UnimplementedError("the CUDA module cannot launch on a frontend's stream");
  std::shared_ptr<MappedGpu> gpu;
  EXPERTD_CLIENT_ASSIGN(gpu, MappedGpu::Open(context, **module, std::move(identity)));
  const std::lock_guard lock(mutex_);
  if (closed_) return ClosedError();
  return gpus_[ordinal] = gpu;
}

std::shared_ptr<CacheLink> LayerMapper::LinkOf(const MappedLayer& layer) const {
  for (const std::shared_ptr<CacheLink>& link : links_) {
    const CacheLink::Source& cache = link->source();
    if (!link->closed() && &link->gpu() == &layer.gpu() &&
        cache.layers.contains(layer.source().number) &&
        cache.fingerprint == layer.source().fingerprint && IsSameShare(cache.view, layer.view())) {
      return link;
    }
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<CacheLink>> LayerMapper::OpenCache(const LayerRef& named,
                                                                  const MappedLayer& layer,
                                                                  Timeout timeout) {
  std::unique_lock lock(mutex_);
  if (std::shared_ptr<CacheLink> open = LinkOf(layer)) return open;
  lock.unlock();
  v1::OpenCacheRequest request;
  v1::MapLayerRequest& asked = *request.mutable_layer();
  Encode(named, asked.mutable_layer());
  asked.mutable_layer()->set_fingerprint(layer.source().fingerprint);
  asked.set_gpu_uuid(layer.gpu().identity().uuid);
  asked.set_module_build(BuildIdOf(layer.gpu().module()));
  v1::OpenCacheResponse response;
  EXPERTD_CLIENT_TRY(CallDaemon(&connection_, "OpenCache", request, &response, timeout));
  const ops::Layer& view = layer.view();
  if (!IsSameShare(view, response.description())) {
    return absl::FailedPreconditionError(
        "the daemon's experts are no longer those of the mapped layer: their shard, dtype, format, "
        "placement or --batch_invariant has changed; restart the frontend");
  }
  CacheLink::Source source = {.fingerprint = layer.source().fingerprint,
                              .layers = {response.layers().begin(), response.layers().end()},
                              .view = view,
                              .shape = {view.routed.spec.experts, view.routed.spec.hidden,
                                        view.top_k, response.tokens(), response.slots()},
                              .slots_bytes = response.slots_bytes(),
                              .mailbox_bytes = response.mailbox_bytes()};
  const auto redeem = [&](const std::string& ticket) {
    return RedeemTicket(connection_.socket_path(), ticket, connection_.LimitOf(timeout));
  };
  Redeemed slots;
  EXPERTD_CLIENT_ASSIGN(slots, redeem(response.slots_ticket()));
  source.slots = std::move(slots.memory);
  EXPERTD_CLIENT_ASSIGN(source.mailbox, redeem(response.mailbox_ticket()));
  std::shared_ptr<CacheLink> link;
  EXPERTD_CLIENT_ASSIGN(link, CacheLink::Open(layer.shared_gpu(), std::move(source)));
  lock.lock();
  if (closed_) return ClosedError();
  links_.push_back(link);
  return link;
}

std::vector<std::shared_ptr<CacheLink>> LayerMapper::TakeClosedLinks() {
  const std::lock_guard lock(mutex_);
  const auto closed =
      std::ranges::partition(links_, [](const auto& link) { return !link->closed(); });
  std::vector<std::shared_ptr<CacheLink>> taken(closed.begin(), closed.end());
  links_.erase(closed.begin(), closed.end());
  return taken;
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
    const std::optional<ExpertdFailureSlot> failure = gpu->TakeFailure();
    if (!failure) continue;
    first.Update(IsIndexerFailure(*failure) ? DescribeIndexerFailure(*failure)
                                            : DescribeFailure(*failure, layers_));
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
  const auto links = std::exchange(links_, {});
  lock.unlock();
  for (const auto& link : links) link->Close();  // A graph may keep it, but not the daemon's model.
}

}  // namespace api
}  // namespace expertd
