#include "service/transport/grpc/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <fstream>
#include <memory>

#include "absl/strings/str_cat.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

// `loaded` is what OpenSSL made of the file. gRPC would only say that it cannot listen.
absl::StatusOr<std::string> Contents(const char* flag, const std::string& path, int loaded) {
  std::ifstream file(path);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", flag, "=", path));
  if (loaded == 1) return std::string(std::istreambuf_iterator<char>(file), {});
  const char* const reason = ERR_reason_error_string(ERR_get_error());
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot use ", flag, "=", path, " as PEM: ", reason == nullptr ? "unreadable" : reason));
}

}  // namespace

absl::StatusOr<Tls> Tls::Read(const std::string& certificate, const std::string& key,
                              const std::string& client_ca) {
  Tls tls;
  if (certificate.empty() && key.empty() && client_ca.empty()) return tls;
  if (certificate.empty() || key.empty()) {
    return absl::InvalidArgumentError("TLS needs both --tls_cert and --tls_key");
  }
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> trial(SSL_CTX_new(TLS_server_method()),
                                                                SSL_CTX_free);
  // Else an encrypted key would have it ask for a password on the terminal.
  SSL_CTX_set_default_passwd_cb(trial.get(), [](char*, int, int, void*) { return -1; });
  EXPERTD_ASSIGN_OR_RETURN(tls.certificate, Contents("--tls_cert", certificate,
                                                     SSL_CTX_use_certificate_chain_file(
                                                         trial.get(), certificate.c_str())));
  EXPERTD_ASSIGN_OR_RETURN(tls.key, Contents("--tls_key", key,
                                             SSL_CTX_use_PrivateKey_file(trial.get(), key.c_str(),
                                                                         SSL_FILETYPE_PEM) == 1 &&
                                                 SSL_CTX_check_private_key(trial.get()) == 1));
  if (client_ca.empty()) return tls;
  EXPERTD_ASSIGN_OR_RETURN(tls.client_ca, Contents("--tls_client_ca", client_ca,
                                                   SSL_CTX_load_verify_locations(
                                                       trial.get(), client_ca.c_str(), nullptr)));
  return tls;
}

}  // namespace expertd::service
