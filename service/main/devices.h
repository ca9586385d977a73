// Opening the devices that the flags name.

#ifndef EXPERTD_SERVICE_MAIN_DEVICES_H_
#define EXPERTD_SERVICE_MAIN_DEVICES_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "service/device/device.h"
#include "service/models/model.h"

namespace expertd::service {

struct DeviceFlags {
  std::string module_directory;
  std::vector<std::string> names;  // Or just "auto": every GPU that opens, then the CPU.
  DeviceOptions cpu;
  DeviceOptions cuda;
};

// At least one, in order. A device that is named and absent is an error, and so with "auto" is a
// machine that has GPUs of which none opens.
absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenDevices(const DeviceFlags& flags);

// For ModelOptions::cache_cpu. It is empty if the CPU is not among the devices.
decltype(ModelOptions::cache_cpu) CacheCpuOpener(const DeviceFlags& flags,
                                                 absl::Span<const std::unique_ptr<Device>> devices);

// This machine's devices. But if a GPU that is named does not open, those of another machine, whose
// GPUs are stand-ins and must all have budgets.
absl::StatusOr<Machine> OpenMachine(const DeviceFlags& flags, const Budgets& budgets);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_DEVICES_H_
