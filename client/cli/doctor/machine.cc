#include "client/cli/doctor/machine.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/base/output.h"
#include "expertd/client.h"
#include "expertd/daemon.h"

namespace expertd::cli {
namespace {

// The number after the word `key`, or without a key the first one. 0 if there is none.
uint64_t NumberIn(const char* path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  uint64_t number = 0;
  file >> number;
  return number;
}

struct Trial {
  absl::StatusOr<DeviceList> devices;
  std::vector<std::string> warnings;
};

Trial RunTrialDaemon(const std::string& devices) {
  // A file in memory, since the temporary folder may be read-only.
  const int log = memfd_create("expertd-log", MFD_CLOEXEC);
  const absl::Cleanup close_log = [log] { close(log); };
  const std::string log_path = absl::StrCat("/proc/", getpid(), "/fd/", log);
  const absl::StatusOr<Daemon> daemon =
      Daemon::Launch({.devices = devices,
                      .flags = {"--log_format=json", "--log_level=warning"},
                      .log_file = log_path,
                      .timeout = absl::Minutes(5)});
  if (!daemon.ok()) return {daemon.status()};
  const absl::StatusOr<Client> client =
      Client::Connect({.address = daemon->address(), .lease = false});
  Trial trial = {client.ok() ? client->ListDevices() : client.status()};
  std::ifstream lines(log_path);
  for (std::string line; std::getline(lines, line);) {
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    trial.warnings.push_back(entry.is_object() ? entry.value("message", line) : line);
  }
  return trial;
}

// `cpu.free_bytes` takes the cgroups' limits into account, and MemAvailable does not.
Finding JudgeHostMemory(const DeviceInfo& cpu) {
  const uint64_t machine = NumberIn("/proc/meminfo", "MemAvailable:") << 10;
  const std::string found = absl::StrCat(GiB(cpu.free_bytes), " GiB of host memory is available");
  if (cpu.free_bytes < machine / 2) {
    return {"memory", Verdict::kWarning,
            absl::StrCat(found, " under a cgroup's limit, of the machine's ", GiB(machine)),
            "Raise the container's or service's memory limit if a model's experts must lie in host "
            "memory. expertd --model=DIR --describe gives their size"};
  }
  if (cpu.free_bytes < uint64_t{1} << 30)
    return {"memory", Verdict::kWarning, found, "Stop other programs, or add memory"};
  return {"memory", Verdict::kOk, found};
}

}  // namespace

void CheckTrialDaemon(bool open_gpus, Findings& findings) {
  const Trial trial = RunTrialDaemon(open_gpus ? "auto" : "cpu");
  const Trial on_cpu = trial.devices.ok() || !open_gpus ? trial : RunTrialDaemon("cpu");
  if (!on_cpu.devices.ok()) {
    findings.push_back({"install", Verdict::kFailure,
                        std::string(on_cpu.devices.status().message()),
                        "Unless that names a limit to raise, install expertd again: the daemon "
                        "belongs beside expertctl, and its modules in ../lib/expertd"});
    return;
  }
  if (!trial.devices.ok()) {
    findings.push_back({"driver", Verdict::kFailure, std::string(trial.devices.status().message()),
                        "Update or repair the driver, or build expertd with this GPU's toolchain"});
  }
  for (const std::string& warning : trial.warnings) {
    findings.push_back({"driver", Verdict::kWarning, warning,
                        "To use that GPU, install its driver and expertd's module for it, and in a "
                        "container pass the GPU in"});
  }
  const std::vector<DeviceInfo>& devices = on_cpu.devices->devices;
  if (open_gpus && trial.devices.ok() && trial.warnings.empty() && devices.size() == 1)
    findings.push_back({"driver", Verdict::kOk, "there is no GPU, so the CPU serves"});
  for (const DeviceInfo& device : devices) {
    if (device.name == "cpu") {
      findings.push_back(JudgeHostMemory(device));
    } else {
      findings.push_back({"driver", Verdict::kOk,
                          absl::StrCat(device.name, " runs kernels: ", device.description, ", ",
                                       device.isa, ", ", GiB(device.free_bytes), " GiB free")});
    }
  }
}

void CheckLimits(Findings& findings) {
  const size_t before = findings.size();
  const auto warn = [&](std::string found, std::string advice) {
    findings.push_back({"limits", Verdict::kWarning, std::move(found), std::move(advice)});
  };
  rlimit limit = {};
  for (const auto& [resource, flag] : {std::pair{RLIMIT_AS, "-v"}, {RLIMIT_DATA, "-d"}}) {
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    warn(absl::StrCat("ulimit ", flag, " is ", GiB(limit.rlim_cur),
                      " GiB, and also counts memory that is only reserved"),
         absl::StrCat("Run ulimit ", flag, " unlimited, and limit memory with a cgroup"));
  }
  // The daemon raises its soft limit, and lets one connection map a quarter as many regions.
  constexpr rlim_t kFewFiles = 4096;
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_max < kFewFiles) {
    warn(absl::StrCat("the hard limit of open files is ", limit.rlim_max,
                      ", so a client can map only ", limit.rlim_max / 4, " regions and rings"),
         "Raise it to 65536: ulimit -Hn, systemd's LimitNOFILE or Docker's --ulimit nofile");
  }
  constexpr uint64_t kDefaultMappings = 65530;
  if (const uint64_t most = NumberIn("/proc/sys/vm/max_map_count");
      most != 0 && most < kDefaultMappings) {
    warn(absl::StrCat("vm.max_map_count is ", most, ", and each region takes a mapping"),
         absl::StrCat("As root, run sysctl vm.max_map_count=", kDefaultMappings));
  }
  if (findings.size() == before)
    findings.push_back({"limits", Verdict::kOk, "address space, open files and mappings suffice"});
}

void CheckHugePages(Findings& findings) {
  constexpr char kSetting[] = "/sys/kernel/mm/transparent_hugepage/enabled";
  constexpr char kCost[] = ", which slows experts on the CPU";
  std::string modes;  // Such as "always [madvise] never".
  std::getline(std::ifstream(kSetting), modes);
  Finding finding = {"huge pages", Verdict::kWarning};
  if (modes.empty()) {
    finding.found = absl::StrCat("this kernel shows no transparent huge pages", kCost);
    finding.advice = "Use a kernel with CONFIG_TRANSPARENT_HUGEPAGE, outside any sandbox";
  } else if (absl::StrContains(modes, "[never]")) {
    finding.found = absl::StrCat("transparent huge pages are off", kCost);
    finding.advice = absl::StrCat("As root, run echo madvise > ", kSetting);
  } else if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) {
    finding.found = absl::StrCat("a parent process has turned transparent huge pages off", kCost);
    finding.advice = "Start the daemon from a process that has not set PR_SET_THP_DISABLE";
  } else {
    finding.verdict = Verdict::kOk;
    finding.found = "transparent huge pages are on";
  }
  findings.push_back(std::move(finding));
}

}  // namespace expertd::cli
