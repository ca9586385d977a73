#include "service/transport/grpc/rpc.h"

#include <grpc/grpc_security_constants.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/local_sockets.h"

namespace expertd::service {
namespace {

// gRPC gives these properties only for a certificate that it has verified.
bool HasCertificateOf(const grpc::ServerContext& context, const std::vector<std::string>& names) {
  const std::shared_ptr<const grpc::AuthContext> peer = context.auth_context();
  if (peer == nullptr) return false;
  for (const char* property : {GRPC_X509_CN_PROPERTY_NAME, GRPC_X509_SAN_PROPERTY_NAME}) {
    for (const grpc::string_ref& name : peer->FindPropertyValues(property)) {
      if (std::ranges::count(names, std::string_view(name.data(), name.size())) > 0) return true;
    }
  }
  return false;
}

}  // namespace

// A Unix connection's peer is named after its descriptor. gRPC 1.51 closes that only once the
// connection's last call is destroyed, so the number cannot have passed to another user's.
int Rpc::UnixSocketOf(const grpc::ServerContext& context) {
  const std::string peer = context.peer();
  absl::string_view number = peer;
  int fd = -1;
  return absl::ConsumePrefix(&number, "fd:") && absl::SimpleAtoi(number, &fd) ? fd : -1;
}

absl::Status Rpc::CheckMayChangeModels(const grpc::ServerContext& context) const {
  const std::optional<ucred> peer = PeerOf(UnixSocketOf(context));
  if ((peer && peer->uid == geteuid()) || HasCertificateOf(context, door_.model_admins))
    return absl::OkStatus();
  return absl::PermissionDeniedError(
      "only the daemon's own user, on a Unix socket, or a client whose certificate --model_admins "
      "names, may load and unload models");
}

}  // namespace expertd::service
