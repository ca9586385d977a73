#include "service/rpc/endpoint.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <grp.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "service/device/status.h"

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

// -1 for none.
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

  const GroupSocketMode mode;
  FileDescriptor listener = NewSocket(SOCK_SEQPACKET);
  if (!Attach(bind, listener, ticket_path) || listen(listener.get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot listen on ", ticket_path));
  }
  ticket_listener_ = std::move(listener);
  return ChangeGroup(ticket_path, group_);
}

absl::Status Endpoint::GiveToGroup() const {
  return path_.empty() ? absl::OkStatus() : ChangeGroup(path_, group_);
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
  if (!ticket_listener_.valid()) return;
  unlink(path_.c_str());
  unlink((path_ + kTicketSuffix).c_str());
}

std::string Endpoint::Target() const { return absl::StrReplaceAll(Address(port_), {{"%", "%25"}}); }

std::string Endpoint::Address(int port) const {
  return path_.empty() ? absl::StrCat(host_, ":", port) : absl::StrCat("unix:", path_);
}

GroupSocketMode::GroupSocketMode() : previous_(umask(0117)) {}

GroupSocketMode::~GroupSocketMode() { umask(previous_); }

}  // namespace expertd::service
