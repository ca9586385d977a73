#include "service/handlers/layer_use.h"

#include "absl/strings/str_cat.h"
#include "service/base/status.h"

namespace expertd::service {

absl::StatusOr<NamedExperts> FindExperts(const Model& model, const v1::LayerRef& named,
                                         LayerUse use) {
  EXPERTD_ASSIGN_OR_RETURN(const ModelLayer* const layer, model.FindLayer(named.layer()));
  const Shard &own = model.shard, asked = {named.shard().index(), named.shard().count()};
  if (!named.has_shard() && use.routed && own.count > 1) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the daemon has only shard ", own.index, "/", own.count,
        " of the experts: connect to all the shards, or name this one to get its partial sum"));
  }
  if (!named.has_shard() || (asked.index == own.index && asked.count == own.count))
    return NamedExperts{layer, use.routed && !layer->peers.empty()};

  const int64_t experts = layer->view.experts();
  const bool valid = asked.index >= 0 && asked.index < asked.count && asked.count <= experts;
  std::string shares;
  for (const ModelLayer* const share : layer->shares()) {
    if (layer->peers.empty()) break;
    const ExpertRange range = share->range();
    if (valid && range == asked.Of(experts)) return NamedExperts{share, false};
    absl::StrAppend(&shares, ", with experts ", range.first, " to ", range.first + range.count - 1,
                    " on ", share->device().name());
  }
  return absl::FailedPreconditionError(absl::StrCat("the call is for shard ", asked.index, "/",
                                                    asked.count, ", but the daemon has ", own.index,
                                                    "/", own.count, shares));
}

absl::StatusOr<const ModelLayer*> UseLayer(const v1::LayerRef& named, LayerUse use, Call& call) {
  EXPERTD_ASSIGN_OR_RETURN(const Model* const model,
                           call.UseModel(named.model(), named.fingerprint()));
  EXPERTD_ASSIGN_OR_RETURN(const NamedExperts found, FindExperts(*model, named, use));
  if (!found.with_peers) {
    call.UseShare(*found.layer);
  } else if (found.layer->spread != nullptr) {
    call.UseSpreadLayer(*found.layer);
  } else {
    return absl::FailedPreconditionError(
        absl::StrCat("--ranks spreads layer ", named.layer(),
                     " over GPUs that cannot run one call together; name a rank's shard"));
  }
  return found.layer;
}

}  // namespace expertd::service
