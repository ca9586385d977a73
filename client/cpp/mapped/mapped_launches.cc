#include "client/cpp/mapped/mapped_launches.h"

#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/mapped/graph_keeper.h"
#include "client/cpp/mapped/mapped_indexer.h"
#include "client/cpp/transport/connection.h"

namespace expertd {
inline namespace api {
namespace {

constexpr char kNotMapped[] = "expertd/not-mapped";  // A Status payload.

// The `closed` links are let go of, which must not happen during a capture.
absl::Status KeepIfCaptured(const LayerMapper::Found& found, const Operands& operands, void* stream,
                            std::vector<std::shared_ptr<CacheLink>> closed) {
  const CudaDriver& cuda = found.layer->gpu().context().cuda();
  std::optional<Capture> capture;
  EXPERTD_CLIENT_ASSIGN(capture, CaptureOf(cuda, stream));
  if (!capture && !closed.empty()) GraphKeeper::OfLayers().Sweep();
  if (!capture) return absl::OkStatus();
  for (const auto& mapping : operands.mappings())
    EXPERTD_CLIENT_TRY(GraphKeeper::OfRegions().Keep(cuda, *capture, mapping));
  if (found.cache != nullptr) closed.push_back(found.cache);
  for (const auto& link : closed)
    EXPERTD_CLIENT_TRY(GraphKeeper::OfLayers().Keep(cuda, *capture, link));
  return GraphKeeper::OfLayers().Keep(cuda, *capture, found.layer);
}

}  // namespace

MappedLaunches::MappedLaunches(Connection& connection)
    : mode_(connection.options().launch.value_or(LaunchMode::kAuto)),
      timeout_(connection.options().timeout),
      mapper_(connection) {}

absl::StatusOr<bool> MappedLaunches::ServeInstead(const absl::Status& reason) const {
  if (absl::IsCancelled(reason) || absl::IsDeadlineExceeded(reason)) return reason;
  if (mode_ != LaunchMode::kMapped) return false;
  absl::Status refusal(reason.code(),
                       absl::StrCat("the call cannot be mapped: ", reason.message()));
  refusal.SetPayload(kNotMapped, absl::Cord());
  return refusal;
}

bool IsMappingRefusal(const absl::Status& status) {
  return status.GetPayload(kNotMapped).has_value();
}

absl::StatusOr<bool> MappedLaunches::Launch(const LayerRef& named, MappedOp& op,
                                            const CallOptions& options) {
  if (mode_ == LaunchMode::kServed) return false;
  const CudaStream& stream = *options.stream;
  const absl::StatusOr<LayerMapper::Found> found =
      mapper_.Find(named, stream.ordinal, options.timeout);
  if (!found.ok()) return ServeInstead(found.status());
  const MappedGpu& gpu = found->layer->gpu();
  if (!options.device.empty() && options.device != gpu.identity().name &&
      (options.device != "cpu" || found->cache == nullptr)) {
    return ServeInstead(absl::FailedPreconditionError(absl::StrCat(
        "it asks for ", options.device, ", but the layer is on ", gpu.identity().name)));
  }
  Operands operands(stream.ordinal);
  std::unique_lock lock(mutex_);
  const absl::Status reached = op.Bind(operands, regions_);
  lock.unlock();
  if (!reached.ok()) return ServeInstead(reached);
  EXPERTD_CLIENT_TRY(gpu.context().Run([&] {
    EXPERTD_CLIENT_TRY(KeepIfCaptured(*found, operands, stream.handle, mapper_.TakeClosedLinks()));
    return LaunchMapped({*found->layer, found->index, found->cache.get(),
                         options.timeout.value_or(timeout_), operands, options},
                        op);
  }));
  return true;
}

absl::Status MappedLaunches::LaunchIndexer(IndexerCall call, const CallOptions& options) {
  const auto refuse = [](const absl::Status& reason) {
    return absl::Status(reason.code(), absl::StrCat("a call on a cache outside regions must be "
                                                    "mapped, but ",
                                                    reason.message()));
  };
  if (mode_ == LaunchMode::kServed)
    return refuse(absl::FailedPreconditionError("launch is served"));
  const CudaStream& stream = *options.stream;
  const absl::StatusOr<std::shared_ptr<MappedGpu>> gpu =
      mapper_.OpenGpu(stream.ordinal, options.timeout);
  if (!gpu.ok()) return refuse(gpu.status());
  if (!options.device.empty() && options.device != (*gpu)->identity().name)
    return refuse(absl::FailedPreconditionError(absl::StrCat("it asks for ", options.device)));
  Operands operands(stream.ordinal);
  std::unique_lock lock(mutex_);
  const absl::StatusOr<ops::Step> step =
      std::visit([&](const auto* args) { return BindIndexer(*args, regions_, operands); }, call);
  lock.unlock();
  if (!step.ok()) return step.status();
  return (*gpu)->context().Run([&] {
    const CudaDriver& cuda = (*gpu)->context().cuda();
    std::optional<Capture> capture;
    EXPERTD_CLIENT_ASSIGN(capture, CaptureOf(cuda, stream.handle));
    if (capture) {
      for (const auto& mapping : operands.mappings())
        EXPERTD_CLIENT_TRY(GraphKeeper::OfRegions().Keep(cuda, *capture, mapping));
      EXPERTD_CLIENT_TRY(GraphKeeper::OfLayers().Keep(cuda, *capture, *gpu));  // Its failure slot.
    }
    return LaunchIndexerStep(**gpu, *step, options);
  });
}

absl::StatusOr<bool> MappedLaunches::Map(const LayerRef& layer, int ordinal, Timeout timeout) {
  if (mode_ == LaunchMode::kServed) return false;
  absl::Status status = mapper_.Find(layer, ordinal, timeout).status();
  if (status.ok()) return true;
  // A caller that settles on served calls should not do so because of a passing fault.
  if (absl::IsUnavailable(status) || absl::IsNotFound(status)) return status;
  return ServeInstead(status);
}

void MappedLaunches::AddRegion(uint64_t id, GpuRegion region) {
  const std::lock_guard lock(mutex_);
  regions_[id] = std::move(region);
}

void MappedLaunches::RemoveRegion(uint64_t id) {
  const std::lock_guard lock(mutex_);
  regions_.erase(id);
}

}  // namespace api
}  // namespace expertd
