#include "service/handlers/held_layers.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <map>
#include <utility>
#include <vector>

#include "common/local_sockets.h"
#include "expertd/v1/mapping.pb.h"
#include "service/base/file_descriptor.h"
#include "service/base/status.h"
#include "service/checkpoint/checkpoint.h"
#include "service/models/gpu_layer.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

constexpr std::chrono::seconds kHoldersPatience{10};

using HeldLayers = std::map<int64_t, HeldLayer>;  // By the checkpoint's numbers.

// Connects to the holders that the daemon would hand its own weights to: only those could change
// them anyway. It removes the sockets of processes that have ended.
void ConnectToHolders(const std::string& path, const WeightAccess& access,
                      std::vector<FileDescriptor>& holders) {
  const FileDescriptor folder(open(path.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!folder.valid()) return;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; entry != end;
       entry.increment(error)) {
    if (!entry->is_socket(error) || entry->is_symlink(error)) continue;
    const std::string name = entry->path().filename();
    const sockaddr_un address = AddressIn(folder.get(), name);
    FileDescriptor holder(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (connect(holder.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      if (errno == ECONNREFUSED) unlinkat(folder.get(), name.c_str(), 0);
    } else if (access.Check(holder.get()).ok()) {
      holders.push_back(std::move(holder));
    }
  }
}

// False at the end of the holder's list.
bool ReceiveOffer(int holder, std::chrono::steady_clock::time_point deadline, v1::HeldLayer& offer,
                  FileDescriptor& memory) {
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  if (pollfd ready = {holder, POLLIN}; poll(&ready, 1, std::max<int>(left.count(), 0)) <= 0) {
    spdlog::warn("process {} maps an earlier daemon's weights, but does not answer",
                 PeerOf(holder).value_or(ucred{}).pid);
    return false;
  }
  char bytes[512];
  int fd = -1;
  const ssize_t length = ReceiveWithDescriptor(holder, bytes, fd);
  memory = FileDescriptor(fd);
  return length > 0 && memory.valid() && offer.ParseFromArray(bytes, length);
}

void Accept(const Daemon& daemon, const v1::HeldLayer& offer, FileDescriptor memory,
            const OpenedModel& model, HeldLayers& held) {
  const auto device = std::ranges::find_if(daemon.devices, [&](const auto& each) {
    return each->shares() && each->uuid() == offer.gpu_uuid() &&
           each->module_build() == offer.module_build();
  });
  if (device == daemon.devices.end() || held.contains(offer.layer()) ||
      !model.checkpoint->layers().contains(offer.layer())) {
    return;
  }
  if (absl::StatusOr<Buffer> mapped = (*device)->Import(std::move(memory), offer.bytes());
      mapped.ok()) {
    held[offer.layer()] = {device->get(), *std::move(mapped), offer.cached()};
  } else {
    spdlog::warn("layer {} of {} cannot be adopted: {}", offer.layer(), Quoted(model.name),
                 std::string(mapped.status().message()));
  }
}

absl::Status Adopt(HeldLayers held, const std::function<bool()>& cancelled, OpenedModel& model) {
  if (held.empty()) return absl::OkStatus();
  const Checkpoint& checkpoint = *model.checkpoint;
  for (auto& [number, layer] : held) {
    absl::StatusOr<std::optional<ModelLayer>> adopted =
        AdoptLayer(checkpoint, checkpoint.layers().at(number), std::move(layer), cancelled);
    if (!adopted.ok()) {
      EXPERTD_RETURN_IF_ERROR(checkpoint.CheckUnchanged());  // A change would explain the fault.
      return adopted.status();
    }
    if (adopted->has_value()) model.adopted.emplace(number, **std::move(adopted));
  }
  spdlog::info("adopted {} of the {} layers of {} that frontends still map", model.adopted.size(),
               held.size(), Quoted(model.name));
  return absl::OkStatus();
}

}  // namespace

absl::Status AdoptHeldLayers(const Daemon& daemon, absl::Span<OpenedModel> models,
                             const std::function<bool()>& cancelled) {
  std::vector<FileDescriptor> holders;
  for (const std::string& folder : daemon.holder_folders)
    ConnectToHolders(folder, daemon.weight_access, holders);
  if (holders.empty()) return absl::OkStatus();
  std::vector<std::string> fingerprints;
  for (const OpenedModel& model : models) {
    EXPERTD_ASSIGN_OR_RETURN(fingerprints.emplace_back(), model.checkpoint->Fingerprint());
  }
  std::vector<HeldLayers> held(models.size());
  const auto deadline = std::chrono::steady_clock::now() + kHoldersPatience;
  for (const FileDescriptor& holder : holders) {
    v1::HeldLayer offer;
    for (FileDescriptor memory; ReceiveOffer(holder.get(), deadline, offer, memory);) {
      const size_t index =
          std::ranges::find(fingerprints, offer.fingerprint()) - fingerprints.begin();
      if (index < models.size())
        Accept(daemon, offer, std::exchange(memory, FileDescriptor()), models[index], held[index]);
    }
  }
  for (size_t i = 0; i < models.size(); ++i)
    EXPERTD_RETURN_IF_ERROR(Adopt(std::move(held[i]), cancelled, models[i]));
  return absl::OkStatus();
}

}  // namespace expertd::service
