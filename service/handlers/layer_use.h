// Finding the layer that a call names.

#ifndef EXPERTD_SERVICE_HANDLERS_LAYER_USE_H_
#define EXPERTD_SERVICE_HANDLERS_LAYER_USE_H_

#include "expertd/v1/weights.pb.h"
#include "service/handlers/call.h"

namespace expertd::service {

struct LayerUse {
  bool routed = true;  // The call runs the routed experts.
};

struct NamedExperts {
  const ModelLayer* layer;
  bool with_peers;  // They are all those of a spread layer, and not one share's.
};

// Fails unless the daemon has the share of the experts that the call expects.
absl::StatusOr<NamedExperts> FindExperts(const Model& model, const v1::LayerRef& named,
                                         LayerUse use);

// Also makes `call` hold the model, and gives it the weights' device. Of a spread layer, it returns
// the first share unless the call names another.
absl::StatusOr<const ModelLayer*> UseLayer(const v1::LayerRef& named, LayerUse use, Call& call);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_LAYER_USE_H_
