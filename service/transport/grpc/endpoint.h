// The addresses that the daemon listens on.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_ENDPOINT_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_ENDPOINT_H_

#include <sys/types.h>
#include <unistd.h>

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/base/file_descriptor.h"

namespace expertd::service {

// unix:$XDG_RUNTIME_DIR/expertd/expertd.sock, or the same under /run.
std::string DefaultAddress();

struct ListenOptions {
  std::vector<std::string> addresses;  // unix:PATH or HOST:PORT
  bool beyond_loopback = false;        // Whether TCP may go there.
  std::string group;  // Of the sockets, by name or number; by default the process's.
};

// An address that has been checked. A Unix path has also been claimed: its ticket socket listens,
// which keeps a second daemon away while this one is still loading, or stopping.
class Endpoint {
 public:
  // Replaces a socket that nobody listens on, but no other file.
  static absl::StatusOr<std::vector<Endpoint>> Claim(const ListenOptions& options);

  Endpoint(Endpoint&&) = default;
  // Removes the sockets.
  ~Endpoint();

  bool local() const { return !path_.empty(); }
  const std::string& path() const { return path_; }
  // Of its sockets.
  gid_t group() const { return group_ == static_cast<gid_t>(-1) ? getegid() : group_; }
  // -1 for TCP.
  int ticket_listener() const { return ticket_listener_.get(); }

  // Until this, and after Close, connections are refused.
  absl::Status Listen();
  void Close() { sockets_.clear(); }
  // Listening and non-blocking. A host name has one for each of its addresses.
  const std::vector<FileDescriptor>& sockets() const { return sockets_; }
  // Fails if a socket's file has been removed or replaced, so that no client can connect.
  absl::Status CheckFiles() const;

  // As a client is told it. After Listen, both have the port that was bound.
  std::string Address() const;
  int port() const { return port_; }

 private:
  Endpoint() = default;
  absl::Status ClaimPath(std::string_view path);
  absl::Status CheckHostAndPort(const std::string& address, const ListenOptions& options);
  absl::Status ListenOnPort();
  // Gives the file mode 0660 and the group.
  absl::StatusOr<FileDescriptor> ListenAt(const std::string& path, int type);
  bool Owns(const std::string& path) const;

  std::string path_;                     // Absolute; empty for TCP.
  std::map<std::string, ino_t> inodes_;  // Of the files that it has made.
  FileDescriptor ticket_listener_;
  gid_t group_ = -1;
  std::string host_;
  int port_ = 0;
  std::vector<FileDescriptor> sockets_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_ENDPOINT_H_
