// Lists of addresses, and the daemons that a host name stands for.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_ADDRESSES_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_ADDRESSES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace expertd {
inline namespace api {

// Splits a list into at least one address, without repeats.
absl::StatusOr<std::vector<std::string>> SplitAddresses(const std::string& list);

struct Target {
  std::string address;
  std::string host;  // The name that it was found by; empty for a Unix socket.
};

// A target for each of a host's IP addresses, or the Unix socket itself. It may block on DNS.
absl::StatusOr<std::vector<Target>> Resolve(const std::string& address);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_ADDRESSES_H_
