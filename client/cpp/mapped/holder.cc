#include "client/cpp/mapped/holder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/base/macros.h"
#include "common/local_sockets.h"
#include "expertd/v1/mapping.pb.h"
#include "kernels/layer/module.h"

namespace expertd {
inline namespace api {

absl::StatusOr<std::unique_ptr<Holder>> Holder::Listen(const std::string& daemon_socket,
                                                       uid_t daemon_user) {
  auto holder = std::make_unique<Holder>(daemon_socket + kHoldersSuffix, daemon_user);
  absl::Status status = holder->Bind();
  // The last holder to leave removes the folder, and may have done so just now.
  if (absl::IsNotFound(status)) status = holder->Bind();
  if (!status.ok()) return status;
  return holder;
}

Holder::Holder(std::string folder, uid_t daemon_user)
    : folder_(std::move(folder)), daemon_user_(daemon_user) {}

// Frontends and the daemon may be different users. Each end checks the other's credentials, so the
// files' modes need keep nobody out.
absl::Status Holder::Bind() {
  const auto failure = [this] {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot listen in ", folder_));
  };
  if (mkdir(folder_.c_str(), 0700) == 0) {
    chmod(folder_.c_str(), S_ISVTX | 0777);
  } else if (errno != EEXIST) {
    return failure();
  }
  const int opened = open(folder_.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (opened < 0) return failure();
  const UnsharedFd folder(opened);
  const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0) return failure();
  listener_ = std::make_unique<UnsharedFd>(fd);
  // Processes in different pid namespaces may share the folder.
  const std::string name = absl::StrCat(getpid(), "-", absl::Hex(std::random_device()()));
  const sockaddr_un address = AddressIn(folder.get(), name);
  if (bind(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) return failure();
  name_ = name;
  if (listen(fd, SOMAXCONN) != 0 ||
      fchmodat(folder.get(), name.c_str(), 0666, AT_SYMLINK_NOFOLLOW) != 0) {
    return failure();
  }
  return absl::OkStatus();
}

Holder::~Holder() {
  if (!name_.empty()) unlink(absl::StrCat(folder_, "/", name_).c_str());
  rmdir(folder_.c_str());
}

void Holder::Answer(const MappedLayers& layers) const {
  const int fd = accept4(listener(), nullptr, nullptr, SOCK_CLOEXEC);
  if (fd < 0) return;
  const UnsharedFd daemon(fd);
  if (const std::optional<ucred> peer = PeerOf(fd); !peer || peer->uid != daemon_user_) return;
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
    if (SendWithDescriptor(fd, offer.SerializeAsString(), source.memory->get()) < 0) return;
  }
}

}  // namespace api
}  // namespace expertd
