// Finding the layer that a call names.

#ifndef EXPERTD_SERVICE_HANDLERS_LAYER_USE_H_
#define EXPERTD_SERVICE_HANDLERS_LAYER_USE_H_

#include "expertd/v1/weights.pb.h"
#include "service/handlers/call.h"

namespace expertd::service {

struct LayerUse {
  bool routed = true;  // The call runs the routed experts.
};

// That the daemon has the share of the experts that the call expects.
absl::Status CheckShard(const Model& model, const v1::LayerRef& named, LayerUse use);

// Also makes `call` hold the model, and gives it the weights' device.
absl::StatusOr<const ModelLayer*> UseLayer(const v1::LayerRef& named, LayerUse use, Call& call);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_LAYER_USE_H_
