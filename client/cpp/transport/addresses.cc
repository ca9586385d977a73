#include "client/cpp/transport/addresses.h"

#include <netdb.h>

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace expertd {
inline namespace api {

absl::StatusOr<std::vector<std::string>> SplitAddresses(const std::string& list) {
  std::vector<std::string> addresses;
  for (const absl::string_view piece : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    const std::string address(absl::StripAsciiWhitespace(piece));
    // gRPC would take a bare path for a host name, and report a DNS failure.
    if (address.starts_with('/') || address.starts_with('.')) {
      return absl::InvalidArgumentError(
          absl::StrCat("the address ", address, " is a bare path; write unix:", address));
    }
    if (std::ranges::count(addresses, address) == 0) addresses.push_back(address);
  }
  if (addresses.empty()) return absl::InvalidArgumentError("the list of addresses is empty");
  return addresses;
}

absl::StatusOr<std::vector<Target>> Resolve(const std::string& address) {
  if (address.starts_with("unix:")) return std::vector<Target>{{address}};
  const absl::string_view name = absl::StripPrefix(absl::StripPrefix(address, "dns:"), "///");
  const size_t colon = name.rfind(':');
  if (colon == absl::string_view::npos) {
    return absl::InvalidArgumentError(absl::StrCat(address, " is neither unix:PATH nor HOST:PORT"));
  }
  const std::string host(absl::StripSuffix(absl::StripPrefix(name.substr(0, colon), "["), "]"));
  const std::string port(name.substr(colon + 1));
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &first)) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", address, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Target> targets;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    char ip[NI_MAXHOST];
    if (getnameinfo(each->ai_addr, each->ai_addrlen, ip, sizeof ip, nullptr, 0, NI_NUMERICHOST) !=
        0)
      continue;
    const bool v6 = each->ai_family == AF_INET6;
    targets.push_back({absl::StrCat(v6 ? "[" : "", ip, v6 ? "]:" : ":", port), host});
  }
  return targets;
}

}  // namespace api
}  // namespace expertd
