#include "client/cpp/transport/grpc_channel.h"

#include <grpc/support/sync.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/wire/protocol.h"

namespace expertd {
inline namespace api {
namespace {

absl::Status ReadPem(const char* what, const std::string& path, std::string& text) {
  if (path.empty()) return absl::OkStatus();
  std::ifstream file(path);
  if (!file)
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot read the TLS ", what, " ", path));
  std::getline(file, text, '\0');
  if (absl::StrContains(text, "-----BEGIN ")) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the TLS ", what, " ", path, " is not PEM"));
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(const TlsOptions& tls) {
  if (tls.cert.empty() != tls.key.empty() || (tls.ca.empty() && !tls.cert.empty())) {
    return absl::InvalidArgumentError(
        "a client's TLS certificate needs its key, and a CA for the daemon's");
  }
  if (tls.ca.empty()) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions options;
  EXPERTD_CLIENT_TRY(ReadPem("CA", tls.ca, options.pem_root_certs));
  EXPERTD_CLIENT_TRY(ReadPem("certificate", tls.cert, options.pem_cert_chain));
  EXPERTD_CLIENT_TRY(ReadPem("key", tls.key, options.pem_private_key));
  return grpc::SslCredentials(options);
}

// gRPC shows each new socket to a channel's "socket mutator". The setter is public, but the struct
// is in a header that is not installed, src/core/lib/iomgr/socket_mutator.h. This has its layout.
struct SocketMutator {
  struct Table {
    bool (*mutate_fd)(int fd, grpc_socket_mutator*);
    int (*compare)(grpc_socket_mutator*, grpc_socket_mutator*);
    void (*destroy)(grpc_socket_mutator*);
    void (*mutate_fd_2)() = nullptr;  // If set, it takes the place of mutate_fd.
  };

  const Table* table;
  gpr_refcount references;
};

// A child that kept the connection open would keep the lease alive after this process had ended.
void KeepSocketsFromForkedChildren(grpc::ChannelArguments& arguments) {
  static constexpr SocketMutator::Table kTable = {
      .mutate_fd =
          [](int fd, grpc_socket_mutator*) {
            CloseInForkedChildren(fd);
            return true;
          },
      .compare = [](grpc_socket_mutator*, grpc_socket_mutator*) { return 0; },
      .destroy = [](grpc_socket_mutator* self) { delete reinterpret_cast<SocketMutator*>(self); }};
  arguments.SetSocketMutator(
      reinterpret_cast<grpc_socket_mutator*>(new SocketMutator{&kTable, {1}}));
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> MakeChannel(const ClientOptions& options) {
  const std::string& address = options.address;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // Each client has its own socket, which Close() closes.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  KeepSocketsFromForkedChildren(arguments);
  if (address.starts_with("unix:")) {
    // A path is literal, as the daemon takes it, but gRPC would read it as a URI.
    return grpc::CreateCustomChannel(
        absl::StrReplaceAll(address, {{"%", "%25"}, {"?", "%3F"}, {"#", "%23"}}),
        grpc::InsecureChannelCredentials(), arguments);
  }
  // So that a machine which has gone fails a call before its timeout does.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (!options.tls.server_name.empty()) arguments.SetSslTargetNameOverride(options.tls.server_name);
  const auto credentials = Credentials(options.tls);
  if (!credentials.ok()) return credentials.status();
  return grpc::CreateCustomChannel(address, *credentials, arguments);
}

}  // namespace api
}  // namespace expertd
