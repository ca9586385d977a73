#include "client/cli/doctor/doctor.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "client/cli/doctor/frontends.h"
#include "client/cli/doctor/machine.h"
#include "client/cli/doctor/reach.h"

namespace expertd::cli {
namespace {

const char* VerdictName(Verdict verdict) {
  return verdict == Verdict::kOk ? "ok" : verdict == Verdict::kWarning ? "warning" : "failure";
}

// A daemon's or an interpreter's words must not steer the terminal.
std::string WithoutControls(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return text;
}

void PrintFindings(Format format, const Findings& findings) {
  Json list = Json::array();
  for (const Finding& finding : findings) {
    const char* const verdict = VerdictName(finding.verdict);
    if (format == Format::kJson) {
      list.push_back({{"check", finding.check},
                      {"verdict", verdict},
                      {"found", finding.found},
                      {"advice", finding.advice}});
      continue;
    }
    absl::PrintF("%-9s%-14s%s\n", verdict, finding.check, WithoutControls(finding.found));
    if (!finding.advice.empty()) absl::PrintF("%23s%s\n", "-> ", WithoutControls(finding.advice));
  }
  if (format == Format::kJson) PrintJson({{"findings", list}});
}

}  // namespace

absl::Status Doctor(const ClientOptions& options, const std::string& python, Format format) {
  Findings findings;
  std::set<std::string> versions;
  bool gpus_in_use = false;
  const std::string addresses = options.address.empty() ? DefaultAddress() : options.address;
  for (const absl::string_view address : absl::StrSplit(addresses, ',')) {
    ClientOptions one = options;
    one.address = std::string(address);
    const std::optional<DeviceList> daemon = CheckDaemon(one, findings);
    if (!daemon) continue;
    versions.insert(daemon->version);
    for (const DeviceInfo& device : daemon->devices)
      gpus_in_use |= device.name != "cpu" && one.address.starts_with("unix:");
  }
  // A card that is serving may have no memory left for another process's context.
  CheckTrialDaemon(/*open_gpus=*/!gpus_in_use, findings);
  CheckLimits(findings);
  CheckHugePages(findings);
  CheckFrontends(python, versions, findings);
  PrintFindings(format, findings);
  const auto failures = std::ranges::count(findings, Verdict::kFailure, &Finding::verdict);
  if (failures == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(failures, " of the checks failed"));
}

}  // namespace expertd::cli
