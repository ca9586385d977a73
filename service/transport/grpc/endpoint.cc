#include "service/transport/grpc/endpoint.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <grp.h>
#include <netdb.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

constexpr char kTicketSuffix[] = ".fd";
constexpr size_t kLongestPath = sizeof(sockaddr_un::sun_path) - sizeof kTicketSuffix;

// Calls bind or connect.
bool Attach(decltype(&connect) attach, const FileDescriptor& socket, const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

FileDescriptor NewSocket(int type) {
  return FileDescriptor(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

absl::Status RemoveIfStale(const std::string& path, int type) {
  struct stat file = {};
  if (lstat(path.c_str(), &file) != 0) return absl::OkStatus();
  if (!S_ISSOCK(file.st_mode)) {
    return absl::AlreadyExistsError(absl::StrCat(path, " exists and is not a socket"));
  }
  // Only a refusal shows that nobody listens; a full backlog or a lack of permission does not.
  if (Attach(connect, NewSocket(type), path) || errno != ECONNREFUSED) {
    return absl::AlreadyExistsError(absl::StrCat(path, " is in use by another process"));
  }
  if (unlink(path.c_str()) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot replace ", path));
}

// The group's id, or -1 for an empty name.
absl::StatusOr<gid_t> FindGroup(const std::string& name) {
  gid_t number = -1;
  if (name.empty() || absl::SimpleAtoi(name, &number)) return number;
  if (const group* const found = getgrnam(name.c_str())) return found->gr_gid;
  return absl::NotFoundError(
      absl::StrCat("--socket_group is \"", name, "\", but there is no such group"));
}

absl::Status ChangeGroup(const std::string& path, gid_t group) {
  if (lchown(path.c_str(), -1, group) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno,
                             absl::StrCat("cannot give ", path, " to --socket_group ", group));
}

bool IsLoopback(const std::string& host) {
  in_addr address = {};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

// The IP addresses of `host`, each once and in a form that getaddrinfo reads without a lookup.
absl::StatusOr<std::set<std::string>> NumericHosts(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first))
    return absl::UnavailableError(gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::set<std::string> hosts;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    char ip[NI_MAXHOST];
    if (getnameinfo(each->ai_addr, each->ai_addrlen, ip, sizeof ip, nullptr, 0, NI_NUMERICHOST) ==
        0)
      hosts.insert(ip);
  }
  return hosts;
}

// Adds a socket, and replaces a `port` of 0 with the one that was bound. Returns 0, or an errno.
int ListenOnIp(const std::string& ip, int& port, std::vector<FileDescriptor>& sockets) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* address = nullptr;
  if (getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &address) != 0)
    return EADDRNOTAVAIL;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(address, freeaddrinfo);
  FileDescriptor listener(
      socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!listener.valid()) return errno;
  const int fd = listener.get(), on = 1, off = 0;
  // Not SO_REUSEPORT: a second daemon could then bind the same port, and get some of the calls.
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (address->ai_family == AF_INET6) setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (bind(fd, address->ai_addr, address->ai_addrlen) != 0 || listen(fd, SOMAXCONN) != 0 ||
      getsockname(fd, address->ai_addr, &address->ai_addrlen) != 0) {
    return errno;
  }
  port = ntohs(address->ai_family == AF_INET6
                   ? reinterpret_cast<sockaddr_in6*>(address->ai_addr)->sin6_port
                   : reinterpret_cast<sockaddr_in*>(address->ai_addr)->sin_port);
  sockets.push_back(std::move(listener));
  return 0;
}

}  // namespace

std::string DefaultAddress() {
  const char* const runtime = std::getenv("XDG_RUNTIME_DIR");
  return absl::StrCat("unix:", runtime != nullptr && *runtime != '\0' ? runtime : "/run",
                      "/expertd/expertd.sock");
}

absl::StatusOr<std::vector<Endpoint>> Endpoint::Claim(const ListenOptions& options) {
  if (options.addresses.empty()) return absl::InvalidArgumentError("--listen names no address");
  std::vector<Endpoint> endpoints;
  for (const std::string& address : options.addresses) {
    Endpoint endpoint;
    EXPERTD_ASSIGN_OR_RETURN(endpoint.group_, FindGroup(options.group));
    EXPERTD_RETURN_IF_ERROR(address.starts_with("unix:")
                                ? endpoint.ClaimPath(address.substr(5))
                                : endpoint.CheckHostAndPort(address, options));
    endpoints.push_back(std::move(endpoint));
  }
  return endpoints;
}

absl::Status Endpoint::ClaimPath(std::string_view path) {
  if (path.starts_with("///")) path.remove_prefix(2);  // gRPC's other spelling.
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  if (!absolute.has_filename()) return absl::InvalidArgumentError("unix: needs the path of a file");
  path_ = absolute;
  if (path_.size() > kLongestPath) {
    return absl::InvalidArgumentError(absl::StrCat("the socket path ", path_, " has ", path_.size(),
                                                   " bytes, but the limit is ", kLongestPath));
  }
  const std::string folder = absolute.parent_path();
  if (std::filesystem::create_directories(folder, error); error) {
    return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot create ", folder));
  }
  // Two daemons that start at once must not both find the path free.
  const FileDescriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  flock(lock.get(), LOCK_EX);
  const std::string ticket_path = path_ + kTicketSuffix;
  // The ticket socket is the claim: it is the first to be checked, and the last to be removed.
  EXPERTD_RETURN_IF_ERROR(RemoveIfStale(ticket_path, SOCK_SEQPACKET));
  EXPERTD_RETURN_IF_ERROR(RemoveIfStale(path_, SOCK_STREAM));

  EXPERTD_ASSIGN_OR_RETURN(ticket_listener_, ListenAt(ticket_path, SOCK_SEQPACKET));
  return absl::OkStatus();
}

absl::StatusOr<FileDescriptor> Endpoint::ListenAt(const std::string& path, int type) {
  FileDescriptor listener = NewSocket(type);
  const mode_t previous = umask(0117);
  const bool bound = listener.valid() && Attach(bind, listener, path);
  umask(previous);
  struct stat file = {};
  if (!bound || listen(listener.get(), SOMAXCONN) != 0 || lstat(path.c_str(), &file) != 0)
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot listen on ", path));
  inodes_[path] = file.st_ino;
  EXPERTD_RETURN_IF_ERROR(ChangeGroup(path, group_));
  return listener;
}

absl::Status Endpoint::Listen() {
  if (!local()) {
    absl::Status status = ListenOnPort();
    if (status.ok()) return status;
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", Address(), ": ", status.message()));
  }
  EXPERTD_ASSIGN_OR_RETURN(FileDescriptor listener, ListenAt(path_, SOCK_STREAM));
  sockets_.push_back(std::move(listener));
  return absl::OkStatus();
}

absl::Status Endpoint::ListenOnPort() {
  const std::string host(absl::StripSuffix(absl::StripPrefix(host_, "["), "]"));
  int error = 0;
  if (host == "0.0.0.0" || host == "::") {
    // As in gRPC, either wildcard stands for both families.
    if (ListenOnIp("::", port_, sockets_) != 0) error = ListenOnIp("0.0.0.0", port_, sockets_);
  } else {
    EXPERTD_ASSIGN_OR_RETURN(const std::set<std::string> ips, NumericHosts(host));
    error = EADDRNOTAVAIL;
    for (const std::string& ip : ips) {
      // An address may be unavailable, such as localhost's ::1 on a machine without IPv6.
      const int own = ListenOnIp(ip, port_, sockets_);
      if (own == EADDRNOTAVAIL || own == EAFNOSUPPORT) continue;
      if (error = own; error != 0) break;
    }
  }
  return error == 0 ? absl::OkStatus()
                    : absl::UnavailableError(std::generic_category().message(error));
}

bool Endpoint::Owns(const std::string& path) const {
  struct stat file = {};
  if (lstat(path.c_str(), &file) != 0) return errno != ENOENT && errno != ENOTDIR;
  return S_ISSOCK(file.st_mode) && file.st_ino == inodes_.at(path);
}

absl::Status Endpoint::CheckFiles() const {
  for (const auto& [path, inode] : inodes_) {
    if (!Owns(path))
      return absl::NotFoundError(absl::StrCat(path, " has been removed or replaced"));
  }
  return absl::OkStatus();
}

absl::Status Endpoint::CheckHostAndPort(const std::string& address, const ListenOptions& options) {
  const size_t colon = address.rfind(':');
  host_ = address.substr(0, colon);
  const bool bracketed = host_.starts_with('[') && host_.ends_with(']');
  if (colon == std::string::npos || host_.empty() ||
      (!bracketed && absl::StrContains(host_, ':')) ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port_) || port_ < 0 || port_ > 65535) {
    return absl::InvalidArgumentError(
        absl::StrCat("--listen has \"", address, "\", which is neither unix:PATH nor HOST:PORT"));
  }
  if (options.beyond_loopback || IsLoopback(host_)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(address,
                                                 " is not a loopback address: give --tls_cert and "
                                                 "--tls_key, or allow plaintext with --insecure"));
}

Endpoint::~Endpoint() {
  // The ticket socket has the longer name, so it is the last to go.
  for (const auto& [path, inode] : inodes_) {
    if (Owns(path)) unlink(path.c_str());
  }
}

std::string Endpoint::Address() const {
  return local() ? absl::StrCat("unix:", path_) : absl::StrCat(host_, ":", port_);
}

}  // namespace expertd::service
