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

// By the checkpoint's number of the layer, and by the first expert of the share.
using HeldLayers = std::map<std::pair<int64_t, int64_t>, HeldLayer>;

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

// Null if the daemon cannot use the offer. Several devices may be one card, and then --ranks tells
// which has this share.
Device* DeviceFor(const Daemon& daemon, const ModelOptions& options, const v1::HeldLayer& offer,
                  int64_t experts) {
  std::string ranks_device;
  for (const RankGroup& group : options.ranks) {
    const int64_t ranks = std::ssize(group.devices);
    for (int64_t i = 0; i < ranks && offer.layer() >= group.first && offer.layer() <= group.last;
         ++i) {
      if (options.shard.Part(i, ranks).Of(experts).first == offer.first_expert())
        ranks_device = group.devices[i];
    }
  }
  for (const std::unique_ptr<Device>& device : daemon.devices) {
    if (device->shares() && device->uuid() == offer.gpu_uuid() &&
        device->module_build() == offer.module_build() &&
        (options.ranks.empty() || device->name() == ranks_device)) {
      return device.get();
    }
  }
  return nullptr;
}

void Accept(const Daemon& daemon, const ModelOptions& options, const v1::HeldLayer& offer,
            FileDescriptor memory, const OpenedModel& model, HeldLayers& held) {
  const Checkpoint& checkpoint = *model.checkpoint;
  Device* const device = DeviceFor(daemon, options, offer, checkpoint.settings().experts);
  const ExpertRange own = checkpoint.held(), offered = {offer.first_expert(), offer.experts()};
  const std::pair key(offer.layer(), offered.first);
  if (device == nullptr || held.contains(key) || !checkpoint.layers().contains(offer.layer()) ||
      offered.first < own.first || offered.count < 1 ||
      offered.count > own.first + own.count - offered.first) {
    return;
  }
  if (absl::StatusOr<Buffer> mapped = device->Import(std::move(memory), offer.bytes());
      mapped.ok()) {
    held[key] = {device, *std::move(mapped), offer.cached(), offered};
  } else {
    spdlog::warn("layer {} of {} cannot be adopted: {}", offer.layer(), Quoted(model.name),
                 std::string(mapped.status().message()));
  }
}

absl::Status Adopt(HeldLayers held, const std::function<bool()>& cancelled, OpenedModel& model) {
  if (held.empty()) return absl::OkStatus();
  const Checkpoint& checkpoint = *model.checkpoint;
  for (auto& [key, layer] : held) {
    const int64_t number = key.first;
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
                             const ModelOptions& options) {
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
        Accept(daemon, options, offer, std::exchange(memory, FileDescriptor()), models[index],
               held[index]);
    }
  }
  for (size_t i = 0; i < models.size(); ++i)
    EXPERTD_RETURN_IF_ERROR(Adopt(std::move(held[i]), options.cancelled, models[i]));
  return absl::OkStatus();
}

}  // namespace expertd::service
