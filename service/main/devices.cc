#include "service/main/devices.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/layer/module.h"
#include "service/base/status.h"
#include "service/cache/expert_cache.h"
#include "service/main/stated_gpu.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

std::vector<std::string> PresentDevices(const std::string& module_directory) {
  std::vector<std::string> names;
  for (const char* const kind : {"cuda", "hip", "xpu"}) {
    const absl::StatusOr<const ExpertdModule*> module = LoadModule(module_directory, kind);
    const absl::StatusOr<int> count = module.ok() ? CountDevices(**module) : module.status();
    if (!count.ok()) spdlog::info("no {} devices: {}", kind, std::string(count.status().message()));
    for (int i = 0; i < count.value_or(0); ++i) names.push_back(absl::StrCat(kind, ":", i));
  }
  names.emplace_back("cpu");
  return names;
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
                             name == "cpu" ? Device::Open(flags.module_directory, name, flags.cpu)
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
  const bool automatic = flags.names == std::vector<std::string>{"auto"};
  std::vector<std::unique_ptr<Device>> devices;
  for (const std::string& name : automatic ? PresentDevices(flags.module_directory) : flags.names) {
    const bool cuda = name.starts_with("cuda:");
    absl::StatusOr<std::unique_ptr<Device>> device =
        Device::Open(flags.module_directory, name, cuda ? flags.cuda : flags.cpu);
    if (!device.ok()) {
      const std::string message =
          absl::StrCat("cannot open ", name, ": ", device.status().message());
      // A GPU may be too old, or taken by another process; a bad flag is never passed over.
      if (!automatic || name == "cpu" || absl::IsInvalidArgument(device.status())) {
        return absl::Status(device.status().code(), message);
      }
      spdlog::warn("{}", message);
      continue;
    }
    const Device& opened = **device;
    EXPERTD_RETURN_IF_ERROR(CheckNamedOnce(devices, opened));
    spdlog::info("{}: {}, {}, {} MiB", opened.name(), opened.info().description, opened.info().isa,
                 opened.info().total_bytes >> 20);
    devices.push_back(*std::move(device));
  }
  return devices;
}

std::function<absl::StatusOr<std::shared_ptr<Device>>()> CacheCpuOpener(
    const DeviceFlags& flags, absl::Span<const std::unique_ptr<Device>> devices) {
  const auto* const host = std::ranges::find_if(devices, &Device::is_host);
  if (host == devices.end()) return nullptr;
  DeviceOptions options = flags.cpu;
  // The cache's own thread and the frontend's both spin while the CPU works. If either took a
  // worker's core, the whole layer would wait for that worker.
  if (options.threads == 0) options.threads = std::max((*host)->info().compute_units - 2, 1);
  options.spin = ExpertCache::kSpin;
  // Loads take turns, so no lock is needed.
  return
      [&module = (*host)->module(), options,
       opened =
           std::make_shared<std::weak_ptr<Device>>()]() -> absl::StatusOr<std::shared_ptr<Device>> {
        std::shared_ptr<Device> cpu = opened->lock();
        if (cpu == nullptr) {
          EXPERTD_ASSIGN_OR_RETURN(cpu, Device::Open(module, 0, options));
        }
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
