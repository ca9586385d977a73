// The daemon's log, on standard error.

#ifndef EXPERTD_SERVICE_OBSERVE_LOG_H_
#define EXPERTD_SERVICE_OBSERVE_LOG_H_

#include <string>

#include "absl/status/status.h"

namespace expertd::service {

// Until this succeeds, the log is text.
absl::Status StartLog(const std::string& level, const std::string& format);

// Logs why the daemon exits, whatever the log level. In JSON, each payload of `cause` is a field.
void LogFailure(const absl::Status& cause);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_OBSERVE_LOG_H_
