// What every way to the daemon shares: the limit on a message, methods' paths, and one error.

#ifndef EXPERTD_CLIENT_CPP_WIRE_PROTOCOL_H_
#define EXPERTD_CLIENT_CPP_WIRE_PROTOCOL_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace expertd {
inline namespace api {

inline constexpr int64_t kMaxMessageBytes = 256 << 20;

inline std::string PathOf(absl::string_view method) {
  return absl::StrCat("/expertd.v1.Expertd/", method);
}

inline absl::Status NoAnswer(absl::StatusCode code, absl::string_view address,
                             absl::string_view cause) {
  return {code, absl::StrCat("no answer from expertd at ", address, ": ", cause)};
}

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_WIRE_PROTOCOL_H_
