// Finding the weights of an earlier daemon that frontends still map. mapping.proto has the
// protocol.

#ifndef EXPERTD_SERVICE_HANDLERS_HELD_LAYERS_H_
#define EXPERTD_SERVICE_HANDLERS_HELD_LAYERS_H_

#include <string>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "service/handlers/daemon.h"

namespace expertd::service {

// Gives each model the layers that frontends of these sockets hold under its fingerprint. Their
// contents are yet to be verified. A frontend that does not answer within seconds is passed over.
absl::Status FindHeldLayers(const Daemon& daemon, absl::Span<const std::string> socket_paths,
                            absl::Span<OpenedModel> models);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_HELD_LAYERS_H_
