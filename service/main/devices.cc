#include "service/main/devices.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/layer/module.h"
#include "service/base/cpus.h"
#include "service/base/status.h"
#include "service/cache/expert_cache.h"
#include "service/main/gpu_presence.h"
#include "service/main/stated_gpu.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

using OpenedDevices = std::vector<std::unique_ptr<Device>>;

DeviceOptions CpuOptions(const DeviceFlags& flags, int spinners = 0) {
  DeviceOptions options = flags.cpu;
  if (options.threads == 0) options.threads = DefaultThreads(spinners);
  return options;
}

absl::StatusOr<std::unique_ptr<Device>> OpenNamed(const DeviceFlags& flags,
                                                  const std::string& name) {
  absl::StatusOr<std::unique_ptr<Device>> device = Device::Open(
      flags.module_directory, name, name.starts_with("cuda:") ? flags.cuda : CpuOptions(flags));
  if (!device.ok()) {
    return absl::Status(device.status().code(),
                        absl::StrCat("cannot open ", name, ": ", device.status().message()));
  }
  const ExpertdDeviceInfo& info = (*device)->info();
  spdlog::info("{}: {}, {}, {} MiB", (*device)->name(), info.description, info.isa,
               info.total_bytes >> 20);
  return device;
}

// Every GPU that opens. It fails if there are GPUs and none does: the CPU would serve in their
// place, many times more slowly.
absl::StatusOr<OpenedDevices> OpenAllGpus(const DeviceFlags& flags) {
  OpenedDevices gpus;
  std::vector<std::string> faults;
  std::map<std::string, std::string> absences;  // Why a kind has no devices.
  for (const std::string kind : {"cuda", "hip", "xpu"}) {
    const absl::StatusOr<const ExpertdModule*> module = LoadModule(flags.module_directory, kind);
    const absl::StatusOr<int> count = module.ok() ? CountDevices(**module) : module.status();
    if (const std::string cause(count.status().message()); !count.ok()) {
      if (kind == "cuda" && NvidiaDriverHasGpu()) {
        faults.push_back(absl::StrCat("cannot use NVIDIA's GPUs: ", cause));
      } else {
        spdlog::info("no {} devices: {}", kind, cause);
        absences[kind] = cause;
      }
    }
    for (int i = 0; i < count.value_or(0); ++i) {
      absl::StatusOr<std::unique_ptr<Device>> gpu = OpenNamed(flags, absl::StrCat(kind, ":", i));
      if (absl::IsInvalidArgument(gpu.status())) return gpu.status();  // A bad flag.
      if (gpu.ok()) {
        gpus.push_back(*std::move(gpu));
      } else {
        faults.emplace_back(gpu.status().message());  // Too old, say, or another process's.
      }
    }
  }
  if (gpus.empty() && !faults.empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        absl::StrJoin(faults, "; "), ". To serve on the CPU alone, pass --devices=cpu"));
  }
  for (const std::string& fault : faults) spdlog::warn("{}", fault);
  if (!gpus.empty()) return gpus;
  for (const std::string& kind : GpuKindsOnBus())
    spdlog::warn("the CPU serves, though the PCI bus has a GPU for {}: {}", kind, absences[kind]);
  return gpus;
}

absl::Status CheckNamedOnce(absl::Span<const std::unique_ptr<Device>> earlier,
                            const Device& device) {
  if (std::ranges::count(earlier, device.name(), &Device::name) == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("--devices names ", device.name(), " twice"));
}

// `absence` says why this machine will not do.
absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenStatedDevices(
    const DeviceFlags& flags, const Budgets& budgets, const absl::Status& absence) {
  std::vector<std::unique_ptr<Device>> devices;
  for (const std::string& name : flags.names) {
    EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Device> device,
                             name == "cpu"
                                 ? Device::Open(flags.module_directory, name, CpuOptions(flags))
                                 : OpenStatedGpu(name));
    EXPERTD_RETURN_IF_ERROR(CheckNamedOnce(devices, *device));
    if (!device->is_host() && !BudgetOf(budgets, *device)) {
      return absl::NotFoundError(absl::StrCat(absence.message(),
                                              "; to plan for another machine, state the memory of ",
                                              device->name(), " in --budget_mib"));
    }
    devices.push_back(std::move(device));
  }
  spdlog::info("planning for another machine: {}", std::string(absence.message()));
  return devices;
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenDevices(const DeviceFlags& flags) {
  if (flags.names.empty()) return absl::InvalidArgumentError("--devices names no device");
  OpenedDevices devices;
  if (flags.names == std::vector<std::string>{"auto"}) {
    EXPERTD_ASSIGN_OR_RETURN(devices, OpenAllGpus(flags));
    EXPERTD_ASSIGN_OR_RETURN(devices.emplace_back(), OpenNamed(flags, "cpu"));
    return devices;
  }
  for (const std::string& name : flags.names) {
    EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenNamed(flags, name));
    EXPERTD_RETURN_IF_ERROR(CheckNamedOnce(devices, *device));
    devices.push_back(std::move(device));
  }
  return devices;
}

decltype(ModelOptions::cache_cpu) CacheCpuOpener(
    const DeviceFlags& flags, absl::Span<const std::unique_ptr<Device>> devices) {
  const auto* const host = std::ranges::find_if(devices, &Device::is_host);
  if (host == devices.end()) return nullptr;
  // Loads take turns, so no lock is needed.
  return [&device = **host, flags, opened = std::make_shared<std::weak_ptr<Device>>()](
             int gpus) -> absl::StatusOr<std::shared_ptr<Device>> {
    std::shared_ptr<Device> cpu = opened->lock();
    if (cpu != nullptr) return cpu;
    // Each GPU's cache and frontend have a thread that spins while the CPU works. If either took a
    // worker's CPU, the whole layer would wait for that worker.
    DeviceOptions options = CpuOptions(flags, /*spinners=*/2 * gpus);
    options.spin = ExpertCache::kSpin;
    EXPERTD_ASSIGN_OR_RETURN(cpu, Device::Open(device.module(), 0, options));
    *opened = cpu;
    return cpu;
  };
}

absl::StatusOr<Machine> OpenMachine(const DeviceFlags& flags, const Budgets& budgets) {
  absl::StatusOr<std::vector<std::unique_ptr<Device>>> devices = OpenDevices(flags);
  Machine machine = {.stated = !devices.ok() && !absl::IsInvalidArgument(devices.status()) &&
                               flags.names.front() != "auto"};
  if (machine.stated) devices = OpenStatedDevices(flags, budgets, devices.status());
  EXPERTD_ASSIGN_OR_RETURN(machine.devices, std::move(devices));
  machine.cache_cpu = CacheCpuOpener(flags, machine.devices);
  return machine;
}

}  // namespace expertd::service
