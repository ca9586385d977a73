#include "client/cpp/mapped/holder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/local_sockets.h"
#include "expertd/v1/mapping.pb.h"
#include "kernels/layer/module.h"

namespace expertd {
inline namespace api {

// Processes in different pid namespaces may share the folder.
Holder::Holder(const std::string& daemon_socket, uid_t daemon_user)
    : folder_(daemon_socket + kHoldersSuffix),
      daemon_user_(daemon_user),
      name_(absl::StrCat(getpid(), "-", absl::Hex(std::random_device()()))) {}

absl::Status Holder::Listen() {
  const std::string path = absl::StrCat(folder_, "/", name_);
  if (listener_ != nullptr && access(path.c_str(), F_OK) == 0) return absl::OkStatus();
  listener_.reset();
  const auto failure = [this] {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot listen in ", folder_));
  };
  if (!MakeHoldersFolder(folder_)) return failure();
  const int opened = open(folder_.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (opened < 0) return failure();
  const UnsharedFd folder(opened);
  const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0) return failure();
  auto listener = std::make_unique<UnsharedFd>(fd);
  unlinkat(folder.get(), name_.c_str(), 0);
  const sockaddr_un address = AddressIn(folder.get(), name_);
  if (bind(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(fd, SOMAXCONN) != 0 ||
      fchmodat(folder.get(), name_.c_str(), 0666, AT_SYMLINK_NOFOLLOW) != 0) {
    return failure();
  }
  listener_ = std::move(listener);
  return absl::OkStatus();
}

Holder::~Holder() {
  unlink(absl::StrCat(folder_, "/", name_).c_str());
  rmdir(folder_.c_str());  // If it was the last.
}

bool Holder::Answer(const MappedLayers& layers) const {
  const int fd = accept4(listener(), nullptr, nullptr, SOCK_CLOEXEC);
  if (fd < 0) return false;
  const UnsharedFd daemon(fd);
  if (const std::optional<ucred> peer = PeerOf(fd); !peer || peer->uid != daemon_user_) return true;
  const timeval patience = {.tv_sec = 10};  // The daemon reads one holder after another.
  setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  for (const auto& layer : layers) {
    const MappedLayer::Source& source = layer->source();
    v1::HeldLayer offer;
    offer.set_fingerprint(source.fingerprint);
    offer.set_layer(source.number);
    offer.set_gpu_uuid(layer->gpu().identity().uuid);
    offer.set_module_build(BuildIdOf(layer->gpu().module()));
    offer.set_bytes(source.bytes);
    offer.set_cached(layer->view().routed.cached);
    offer.set_first_expert(layer->view().first_expert);
    offer.set_experts(layer->view().routed.spec.experts);
    if (SendWithDescriptor(fd, offer.SerializeAsString(), source.memory->get()) < 0) break;
  }
  return true;
}

}  // namespace api
}  // namespace expertd
