// Adopting the weights of an earlier daemon that frontends still map. mapping.proto has the
// protocol.

#ifndef EXPERTD_SERVICE_HANDLERS_HELD_LAYERS_H_
#define EXPERTD_SERVICE_HANDLERS_HELD_LAYERS_H_

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "service/handlers/daemon.h"

namespace expertd::service {

// Gives each model the layers that frontends hold under its fingerprint, and that prove to be its
// checkpoint's. A frontend that does not answer within seconds is passed over.
absl::Status AdoptHeldLayers(const Daemon& daemon, absl::Span<OpenedModel> models,
                             const ModelOptions& options);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_HELD_LAYERS_H_
