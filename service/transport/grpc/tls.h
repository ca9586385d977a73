// The daemon's certificate, and who may connect.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_TLS_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_TLS_H_

#include <string>

#include "absl/status/statusor.h"

namespace expertd::service {

// Each is PEM text. All are empty without TLS.
struct Tls {
  // From files. The key must be the certificate's.
  static absl::StatusOr<Tls> Read(const std::string& certificate, const std::string& key,
                                  const std::string& client_ca);

  bool enabled() const { return !certificate.empty(); }

  std::string certificate;
  std::string key;
  std::string client_ca;  // If there is one, clients need a certificate that it signed.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_TLS_H_
