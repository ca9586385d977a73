// The addresses that the daemon listens on.

#ifndef EXPERTD_SERVICE_RPC_ENDPOINT_H_
#define EXPERTD_SERVICE_RPC_ENDPOINT_H_

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/device/file_descriptor.h"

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

  // -1 for TCP.
  int ticket_listener() const { return ticket_listener_.get(); }
  // Once gRPC has bound the path.
  absl::Status GiveToGroup() const;
  // As gRPC reads it.
  std::string Target() const;
  // As a client is told it, given the port that was bound.
  std::string Address(int port) const;

 private:
  Endpoint() = default;
  absl::Status ClaimPath(std::string_view path);
  absl::Status CheckHostAndPort(const std::string& address, const ListenOptions& options);

  std::string path_;  // Absolute; empty for TCP.
  FileDescriptor ticket_listener_;
  gid_t group_ = -1;
  std::string host_;
  int port_ = 0;
};

// While it lives, the sockets that this process binds get mode 0660.
class GroupSocketMode {
 public:
  GroupSocketMode();
  GroupSocketMode(const GroupSocketMode&) = delete;
  ~GroupSocketMode();

 private:
  const unsigned previous_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_RPC_ENDPOINT_H_
