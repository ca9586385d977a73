// Checks of the Python environment that frontends run in.

#ifndef EXPERTD_CLIENT_CLI_DOCTOR_FRONTENDS_H_
#define EXPERTD_CLIENT_CLI_DOCTOR_FRONTENDS_H_

#include <set>
#include <string>

#include "client/cli/doctor/finding.h"

namespace expertd::cli {

// Compares the package's version with the daemons', and adds what it says of vLLM and transformers.
void CheckFrontends(const std::string& python, const std::set<std::string>& daemon_versions,
                    Findings& findings);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_DOCTOR_FRONTENDS_H_
