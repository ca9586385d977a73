#include "service/handlers/layer_use.h"

#include "absl/strings/str_cat.h"
#include "service/base/status.h"

namespace expertd::service {

absl::Status CheckShard(const Model& model, const v1::LayerRef& named, LayerUse use) {
  const Shard& own = model.shard;
  const v1::Shard& asked = named.shard();
  if (named.has_shard() && (asked.index() != own.index || asked.count() != own.count)) {
    return absl::FailedPreconditionError(absl::StrCat("the call is for shard ", asked.index(), "/",
                                                      asked.count(), ", but the daemon has ",
                                                      own.index, "/", own.count));
  }
  if (named.has_shard() || !use.routed || own.count == 1) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the daemon has only shard ", own.index, "/", own.count,
      " of the experts: connect to all the shards, or name this one to get its partial sum"));
}

absl::StatusOr<const ModelLayer*> UseLayer(const v1::LayerRef& named, LayerUse use, Call& call) {
  EXPERTD_ASSIGN_OR_RETURN(const Model* const found,
                           call.UseModel(named.model(), named.fingerprint()));
  const Model& model = *found;
  EXPERTD_ASSIGN_OR_RETURN(const ModelLayer* const layer, model.FindLayer(named.layer()));
  EXPERTD_RETURN_IF_ERROR(CheckShard(model, named, use));
  if (layer->cached != nullptr) {
    call.UseCachedWeights(*layer->cached);
  } else {
    call.UseWeights(layer->device());
  }
  return layer;
}

}  // namespace expertd::service
