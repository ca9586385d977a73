// expertctl doctor: finds what keeps expertd from working here, or slows it.

#ifndef EXPERTD_CLIENT_CLI_DOCTOR_DOCTOR_H_
#define EXPERTD_CLIENT_CLI_DOCTOR_DOCTOR_H_

#include <string>

#include "absl/status/status.h"
#include "client/cli/base/output.h"
#include "expertd/client.h"

namespace expertd::cli {

// Prints the findings, and fails if any is a failure. `python` is the frontends' interpreter.
absl::Status Doctor(const ClientOptions& options, const std::string& python, Format format);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_DOCTOR_DOCTOR_H_
