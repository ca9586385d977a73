#include "service/base/status.h"
#include "service/handlers/handlers.h"

namespace expertd::service {

absl::Status Handle(const v1::ListDevicesRequest&, v1::ListDevicesResponse& response,
                    Daemon& daemon, Lease&) {
  response.set_version(EXPERTD_VERSION);
  for (const std::unique_ptr<Device>& device : daemon.devices) {
    const ExpertdDeviceInfo& info = device->info();
    EXPERTD_ASSIGN_OR_RETURN(const uint64_t free_bytes, device->FreeBytes());
    v1::Device& message = *response.add_devices();
    message.set_name(device->name());
    message.set_description(info.description);
    message.set_isa(info.isa);
    message.set_uuid(std::string(device->uuid()));
    message.set_total_bytes(info.total_bytes);
    message.set_free_bytes(free_bytes);
    message.set_mappable_regions(device->is_host() || info.can_export != 0);
    message.set_time_sliced(info.time_sliced != 0);
  }
  return absl::OkStatus();
}

}  // namespace expertd::service
