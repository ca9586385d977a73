#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Decode(const v1::IndexerKQuantAndCacheRequest& request,
                    v1::IndexerKQuantAndCacheResponse&, Call& call) {
  auto& args = call.NewArguments<ExpertdIndexerKQuantAndCacheArgs>();
  Tensors& tensors = call.tensors();
  args.ue8m0 = request.ue8m0();
  args.skip_negative_slots = request.skip_negative_slots();
  tensors.Cache(request.cache(), args.cache, Access::kWrite);
  tensors.Input("k", request.k(), args.k);
  tensors.Input("slot_mapping", request.slot_mapping(), args.slot_mapping);
  return call.SetStep(args);
}

}  // namespace expertd::service
