// Checks of this machine, as a daemon started from here would find it.

#ifndef EXPERTD_CLIENT_CLI_DOCTOR_MACHINE_H_
#define EXPERTD_CLIENT_CLI_DOCTOR_MACHINE_H_

#include "client/cli/doctor/finding.h"

namespace expertd::cli {

// Starts a private daemon without a model, and reports its GPUs, warnings and host memory. Unless
// `open_gpus`, it leaves the GPUs alone.
void CheckTrialDaemon(bool open_gpus, Findings& findings);

// This process's resource limits, and the kernel's settings.
void CheckLimits(Findings& findings);
void CheckHugePages(Findings& findings);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_DOCTOR_MACHINE_H_
