// Checks of the way to a running daemon.

#ifndef EXPERTD_CLIENT_CLI_DOCTOR_REACH_H_
#define EXPERTD_CLIENT_CLI_DOCTOR_REACH_H_

#include <optional>

#include "client/cli/doctor/finding.h"
#include "expertd/client.h"

namespace expertd::cli {

// `options` has one address. Returns what the daemon there says of itself, if one is serving.
std::optional<DeviceList> CheckDaemon(const ClientOptions& options, Findings& findings);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_DOCTOR_REACH_H_
