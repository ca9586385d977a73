// The result of one of `expertctl doctor`'s checks.

#ifndef EXPERTD_CLIENT_CLI_DOCTOR_FINDING_H_
#define EXPERTD_CLIENT_CLI_DOCTOR_FINDING_H_

#include <string>
#include <vector>

namespace expertd::cli {

enum class Verdict {
  kOk,
  kWarning,  // expertd works, but perhaps more slowly or not as intended.
  kFailure,
};

struct Finding {
  std::string check;
  Verdict verdict = Verdict::kOk;
  std::string found;
  std::string advice;  // What to do; empty if all is well.
};

using Findings = std::vector<Finding>;

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_DOCTOR_FINDING_H_
