// What the daemon and its clients both do with Unix sockets.

#ifndef EXPERTD_COMMON_LOCAL_SOCKETS_H_
#define EXPERTD_COMMON_LOCAL_SOCKETS_H_

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <optional>
#include <span>
#include <string>

namespace expertd {

// After the path of a daemon's socket: the folder in which frontends that map its weights listen.
inline constexpr char kHoldersSuffix[] = ".held";

// Whether that folder is there now. Frontends and the daemon may be different users. Each end
// checks the other's credentials, so the folder's mode need keep nobody out.
inline bool MakeHoldersFolder(const std::string& path) {
  if (mkdir(path.c_str(), 0700) != 0) return errno == EEXIST;
  return chmod(path.c_str(), S_ISVTX | 0777) == 0;
}

// As sendmsg. The message carries `fd`, unless that is negative.
inline ssize_t SendWithDescriptor(int socket, std::span<const char> bytes, int fd) {
  iovec payload = {const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message = {.msg_iov = &payload, .msg_iovlen = 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {};
  if (fd >= 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    cmsghdr* const header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof fd);
    std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  }
  return sendmsg(socket, &message, MSG_NOSIGNAL);
}

// As recvmsg. The caller owns `fd`, which is -1 if none came.
inline ssize_t ReceiveWithDescriptor(int socket, std::span<char> bytes, int& fd) {
  iovec payload = {bytes.data(), bytes.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {};
  // The length leaves no room for a second descriptor, which nobody would close.
  msghdr message = {.msg_iov = &payload,
                    .msg_iovlen = 1,
                    .msg_control = control,
                    .msg_controllen = CMSG_LEN(sizeof fd)};
  const ssize_t length = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  const cmsghdr* const header = length < 0 ? nullptr : CMSG_FIRSTHDR(&message);
  fd = -1;
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS)
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
  return length;
}

// Of the process at the other end, as of when it connected or began to listen.
inline std::optional<ucred> PeerOf(int socket) {
  ucred peer = {};
  socklen_t length = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return std::nullopt;
  return peer;
}

// The address of `name` in an open folder. It is short, however long the folder's path.
inline sockaddr_un AddressIn(int folder, const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const std::string path = "/proc/self/fd/" + std::to_string(folder) + "/" + name;
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

}  // namespace expertd

#endif  // EXPERTD_COMMON_LOCAL_SOCKETS_H_
