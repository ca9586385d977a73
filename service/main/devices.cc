#include "service/main/devices.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/layer/module.h"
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
    if (std::ranges::count(devices, opened.name(), &Device::name) != 0) {
      return absl::InvalidArgumentError(absl::StrCat("--devices names ", opened.name(), " twice"));
    }
    spdlog::info("{}: {}, {}, {} MiB", opened.name(), opened.info().description, opened.info().isa,
                 opened.info().total_bytes >> 20);
    devices.push_back(*std::move(device));
  }
  return devices;
}

}  // namespace expertd::service
