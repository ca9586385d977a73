// What `expertctl selftest` runs: the conformance table, through a live daemon. It is a program
// of its own so that expertctl links neither the references nor the cases.

#include <algorithm>
#include <cstdio>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "conformance/remote.h"
#include "conformance/selftest/report.h"
#include "conformance/table.h"
#include "service/base/status.h"

ABSL_FLAG(std::string, address, expertd::DefaultAddress(), "The daemon: unix:PATH or HOST:PORT");
ABSL_FLAG(std::string, device, "", "Where to run; by default the daemon's first device");
ABSL_FLAG(std::string, cases, "", "Run only the cases whose names start with this");
ABSL_FLAG(bool, json, false, "Print one JSON document");
ABSL_FLAG(absl::Duration, timeout, absl::Seconds(60), "The limit of each call");

namespace expertd::selftest {
namespace {

using conformance::Case;

// MoeLayer's cases need a daemon with their own checkpoint.
bool IsWanted(const Case& entry, const std::string& prefix) {
  return entry.has_rpc && entry.name.starts_with(prefix) && !entry.name.starts_with("MoeLayer/") &&
         !absl::StrContains(entry.name, "/large_") &&
         (!absl::StrContains(entry.name, "/heavy_") || absl::StrContains(prefix, "/heavy"));
}

absl::StatusOr<Report> Describe(const Client& client, const std::string& device) {
  EXPERTD_ASSIGN_OR_RETURN(const DeviceList list, client.ListDevices());
  std::vector<std::string> names;
  for (const DeviceInfo& info : list.devices) {
    if (device.empty() || info.name == device) return Report{info, list.version};
    names.push_back(info.name);
  }
  return absl::NotFoundError(
      absl::StrCat("the daemon has no device ", device, ", only ", absl::StrJoin(names, ", ")));
}

absl::Status RunCase(const Case& entry, conformance::Remote& remote) {
  conformance::Problem problem(entry.name);
  entry.build(problem);
  EXPERTD_ASSIGN_OR_RETURN(const auto comparator,
                           conformance::Comparator::Create(std::move(problem)));
  return remote.Run(comparator);
}

// A daemon tells only its kernels' names.
ExpertdQuantising QuantisingOf(const std::string& kernel) {
  if (kernel.ends_with("_fp8")) return EXPERTD_QUANTISES_TO_FP8;
  return kernel.ends_with("_int8") ? EXPERTD_QUANTISES_TO_INT8 : EXPERTD_QUANTISES_NOTHING;
}

absl::StatusOr<Report> Run() {
  const std::string prefix = absl::GetFlag(FLAGS_cases);
  std::vector<Case> cases = conformance::WholeTable().cases();
  std::erase_if(cases, [&](const Case& entry) { return !IsWanted(entry, prefix); });
  if (cases.empty()) {
    return absl::InvalidArgumentError(absl::StrCat("no case's name starts with \"", prefix,
                                                   "\"; they are like FusedMoe/silu_few"));
  }

  const absl::Time start = absl::Now();
  const absl::Duration timeout = absl::GetFlag(FLAGS_timeout);
  EXPERTD_ASSIGN_OR_RETURN(Client client, Client::Connect({.address = absl::GetFlag(FLAGS_address),
                                                           .timeout = timeout,
                                                           .connect_timeout = timeout}));
  EXPERTD_ASSIGN_OR_RETURN(Report report, Describe(client, absl::GetFlag(FLAGS_device)));
  // No RPC tells which kernels quantise activations, but their names do.
  conformance::Remote remote(std::move(client), report.device.name, conformance::Transport::kInline,
                             QuantisingOf);
  bool in_region = true;
  for (const Case& entry : cases) {
    in_region = !in_region && remote.client().local();
    remote.set_transport(in_region ? conformance::Transport::kHostRegion
                                   : conformance::Transport::kInline);
    const absl::Status verdict = RunCase(entry, remote);
    Tally& tally = report.ops[entry.name.substr(0, entry.name.find('/'))];
    tally.kernels.merge(remote.TakeKernels());
    if (verdict.ok()) {
      ++tally.passed;
      continue;
    }
    ++tally.failed;
    report.failures.push_back({entry.name, std::string(verdict.message())});
    report.complete = remote.client().CheckHealth().ok();
    if (!report.complete) break;
  }
  report.seconds = absl::ToDoubleSeconds(absl::Now() - start);
  return report;
}

}  // namespace
}  // namespace expertd::selftest

int main(int argc, char** argv) {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  absl::ParseCommandLine(argc, argv);
  const absl::StatusOr<expertd::selftest::Report> report = expertd::selftest::Run();
  if (!report.ok()) {
    absl::FPrintF(stderr, "expertctl: %s: %s\n", absl::StatusCodeToString(report.status().code()),
                  report.status().message());
    return 1;
  }
  absl::GetFlag(FLAGS_json) ? PrintJson(*report) : PrintText(*report);
  return report->Passed() && std::fflush(stdout) == 0 ? 0 : 1;
}
