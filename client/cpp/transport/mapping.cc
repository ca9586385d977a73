#include "client/cpp/transport/mapping.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/base/macros.h"
#include "common/local_sockets.h"

namespace expertd {
inline namespace api {
namespace {

class HostMapping final : public Mapping {
 public:
  HostMapping(void* data, uint64_t bytes) : data_(data), bytes_(bytes) {}
  ~HostMapping() override { munmap(data_, bytes_); }

  void* data() const override { return data_; }
  std::optional<int> cuda_ordinal() const override { return std::nullopt; }
  absl::Status Synchronize(std::optional<void*>) const override { return absl::OkStatus(); }

  absl::Status Unshare() override {
    void* const copy =
        mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot copy a region");
    std::memcpy(copy, data_, bytes_);
    if (mremap(copy, bytes_, bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, data_) == MAP_FAILED) {
      const int error = errno;
      munmap(copy, bytes_);
      return absl::ErrnoToStatus(error, "cannot replace a region with its copy");
    }
    return absl::OkStatus();
  }

 private:
  void* data_;
  uint64_t bytes_;
};

absl::Status SocketError(const std::string& path) {
  const int error = errno;
  const std::string message = absl::StrCat("cannot fetch a region's descriptor from ", path, ": ",
                                           std::generic_category().message(error));
  return error == EAGAIN ? absl::DeadlineExceededError(message) : absl::UnavailableError(message);
}

// Repeats a call on a socket whose waits last one slice, until it succeeds.
template <typename SystemCall>
absl::Status Persist(const std::string& path, const WaitLimit& limit, SystemCall call) {
  while (call() < 0) {
    if (errno == EINTR) errno = EAGAIN;
    if (errno != EAGAIN || absl::Now() >= limit.deadline) return SocketError(path);
    EXPERTD_CLIENT_TRY(limit.Check());
  }
  return absl::OkStatus();
}

absl::StatusOr<int> ReceiveDescriptor(int socket, const std::string& path, const WaitLimit& limit) {
  char answer = 1;
  int fd = -1;
  EXPERTD_CLIENT_TRY(
      Persist(path, limit, [&] { return ReceiveWithDescriptor(socket, {&answer, 1}, fd); }));
  if (fd >= 0) return fd;
  if (answer == 0) {
    return absl::ResourceExhaustedError("this process has no descriptor left to map a region");
  }
  return absl::UnavailableError(absl::StrCat(path, " did not honour the region's ticket"));
}

}  // namespace

absl::StatusOr<Redeemed> RedeemTicket(const std::string& socket_path, const std::string& ticket,
                                      const WaitLimit& limit) {
  const std::string path = socket_path + ".fd";
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return absl::InvalidArgumentError(absl::StrCat(path, " is longer than the ",
                                                   sizeof address.sun_path - 1,
                                                   " bytes that a socket's path may have"));
  }
  path.copy(address.sun_path, path.size());

  const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (fd < 0) return SocketError(path);
  auto owned = std::make_unique<UnsharedFd>(fd);
  const timeval slice = absl::ToTimeval(absl::FromChrono(kWaitSlice));
  if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &slice, sizeof slice) != 0 ||
      setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &slice, sizeof slice) != 0) {
    return SocketError(path);
  }
  EXPERTD_CLIENT_TRY(Persist(path, limit, [&] {
    return connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof address);
  }));
  EXPERTD_CLIENT_TRY(
      Persist(path, limit, [&] { return send(fd, ticket.data(), ticket.size(), MSG_NOSIGNAL); }));
  const absl::StatusOr<int> memory = ReceiveDescriptor(fd, path, limit);
  if (!memory.ok()) return memory.status();
  return Redeemed{std::make_unique<UnsharedFd>(*memory), std::move(owned)};
}

absl::StatusOr<std::unique_ptr<Mapping>> MapHost(int fd, uint64_t bytes) {
  // The pages exist already; entering them now spares the first call its faults.
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
  if (data == MAP_FAILED) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot map a region of ", bytes, " bytes"));
  }
  return std::make_unique<HostMapping>(data, bytes);
}

}  // namespace api
}  // namespace expertd
