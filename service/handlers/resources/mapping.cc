#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/local_sockets.h"
#include "kernels/layer/layer_memory.h"
#include "service/base/status.h"
#include "service/handlers/handlers.h"
#include "service/handlers/layer_use.h"

namespace expertd::service {
namespace {

// A lease's id is a secret, so messages give its number.
absl::StatusOr<Mapper> MapperFor(Daemon& daemon, Lease& lease, UnixSocket socket) {
  EXPERTD_RETURN_IF_ERROR(daemon.weight_access.Check(socket.fd));
  if (lease.number() == 0) return absl::FailedPreconditionError("mapping weights needs a lease");
  const ucred peer = PeerOf(socket.fd).value_or(ucred{});
  // Another user may not be able to write beside the daemon's sockets.
  if (peer.uid != geteuid()) std::ranges::for_each(daemon.holder_folders, MakeHoldersFolder);
  const pid_t process = peer.pid;  // 0 in another pid namespace.
  return Mapper{.lease = lease.number(),
                .name = absl::StrCat("lease ", lease.number(),
                                     process == 0 ? "" : absl::StrCat(" (process ", process, ")")),
                .alive = [weak = lease.weak_from_this()] {
                  const std::shared_ptr<Lease> own = weak.lock();
                  return own != nullptr && !own->ended();
                }};
}

void CountCalls(Metrics& metrics, const char* op, const v1::MappedCalls& run) {
  if (run.calls() > 0)
    metrics.CountMapped(metrics.Of(op), run.calls(), run.tokens(), run.failures());
}

struct Mappable {
  ModelHold hold;
  const ModelLayer* layer;
};

// The layer, if this caller may map it. Its model then counts as mapped.
absl::StatusOr<Mappable> FindMappable(const v1::MapLayerRequest& request, bool only_if_cached,
                                      Daemon& daemon, Lease& lease, UnixSocket socket) {
  const v1::LayerRef& named = request.layer();
  EXPERTD_ASSIGN_OR_RETURN(const ModelHold hold,
                           daemon.models.Find(named.model(), named.fingerprint(), lease.number()));
  const Model& model = hold->model;
  EXPERTD_ASSIGN_OR_RETURN(const NamedExperts found, FindExperts(model, named, {}));
  const ModelLayer* const layer = found.layer;
  if (found.with_peers) {
    return absl::FailedPreconditionError(
        absl::StrCat("layer ", named.layer(), " is spread over ", layer->peers.size() + 1,
                     " GPUs, and only one GPU's share can be mapped"));
  }
  const Device& device = layer->device();
  if (!device.shares() || device.uuid() != request.gpu_uuid()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "layer ", named.layer(), " is on ", device.name(), ", and not on the caller's GPU"));
  }
  if (only_if_cached && layer->cached == nullptr) {
    return absl::FailedPreconditionError(
        request.only_if_cached() ? "under MPS, calls are served so that they can merge"
                                 : absl::StrCat("layer ", named.layer(), " is not cached"));
  }
  EXPERTD_ASSIGN_OR_RETURN(Mapper mapper, MapperFor(daemon, lease, socket));
  if (request.module_build().empty() || request.module_build() != device.module_build()) {
    return absl::UnimplementedError(
        "the caller's kernel module is another build than the daemon's");
  }
  EXPERTD_RETURN_IF_ERROR(daemon.models.NoteMapped(model, std::move(mapper)));
  return Mappable{hold, layer};
}

}  // namespace

absl::Status Handle(const v1::MapLayerRequest& request, v1::MapLayerResponse& response,
                    Daemon& daemon, Lease& lease, UnixSocket socket) {
  EXPERTD_ASSIGN_OR_RETURN(const Mappable found,
                           FindMappable(request, request.only_if_cached(), daemon, lease, socket));
  const auto& [hold, layer] = found;
  response.set_fingerprint(hold->model.fingerprint);
  response.set_description(layer::DescribeLayer(layer->view));
  response.set_bytes(layer->memory.bytes());
  response.set_ticket(
      daemon.tickets.Issue({.owner = hold, .fd = layer->memory.fd(), .lapse = [] {}}));
  return absl::OkStatus();
}

absl::Status Handle(const v1::OpenCacheRequest& request, v1::OpenCacheResponse& response,
                    Daemon& daemon, Lease& lease, UnixSocket socket) {
  EXPERTD_ASSIGN_OR_RETURN(
      const Mappable found,
      FindMappable(request.layer(), /*only_if_cached=*/true, daemon, lease, socket));
  ExpertCache& cache = found.layer->cached->cache;
  EXPERTD_ASSIGN_OR_RETURN(const std::shared_ptr<Mailbox> mailbox, cache.OpenMailbox(&lease));
  const ExpertCache::Options& options = cache.options();
  response.set_description(layer::DescribeLayer(found.layer->view));
  response.mutable_layers()->Assign(options.layers.begin(), options.layers.end());
  response.set_slots(options.shape.slots);
  response.set_slots_bytes(cache.slots().bytes());
  response.set_slots_ticket(
      daemon.tickets.Issue({.owner = found.hold, .fd = cache.slots().fd(), .lapse = [] {}}));
  response.set_tokens(options.shape.tokens);
  response.set_mailbox_bytes(mailbox->region().mapped_bytes());
  const std::weak_ptr<Mailbox> weak = mailbox;
  response.set_mailbox_ticket(daemon.tickets.Issue({.owner = mailbox,
                                                    .fd = mailbox->region().fd(),
                                                    .adopt =
                                                        [weak](FileDescriptor connection) {
                                                          if (const auto own = weak.lock())
                                                            own->Attach(std::move(connection));
                                                        },
                                                    .lapse =
                                                        [weak] {
                                                          if (const auto own = weak.lock())
                                                            own->Close();
                                                        }}));
  return absl::OkStatus();
}

absl::Status Handle(const v1::ReportMappedRequest& request, v1::ReportMappedResponse&,
                    Daemon& daemon, Lease& lease, UnixSocket socket) {
  EXPERTD_ASSIGN_OR_RETURN(const Mapper mapper, MapperFor(daemon, lease, socket));
  std::set<const Model*> noted;
  for (const v1::MappedLayerUse& use : request.layers()) {
    if (use.fingerprint().empty()) continue;
    const absl::StatusOr<ModelHold> hold =
        daemon.models.Find("", use.fingerprint(), lease.number());
    if (!hold.ok()) continue;
    const Model& model = (*hold)->model;
    const auto layer = model.layers.find(use.layer());
    if (layer == model.layers.end()) continue;
    if (noted.insert(&model).second) daemon.models.NoteMapped(model, mapper).IgnoreError();

    CountCalls(daemon.metrics, "FusedMoe", use.fused_moe());
    CountCalls(daemon.metrics, "MoeLayer", use.moe_layer());
    const ResidentExperts& experts = layer->second.routed;
    std::vector<uint64_t> tokens(experts.global_experts);
    if (use.expert_tokens().size() != tokens.size() * sizeof tokens[0]) continue;
    std::memcpy(tokens.data(), use.expert_tokens().data(), use.expert_tokens().size());
    daemon.metrics.CountExperts(experts.weights.handle(), tokens, use.sampled_ids());
  }
  if (request.last()) daemon.models.NoteUnmapped(lease.number());
  return absl::OkStatus();
}

}  // namespace expertd::service
