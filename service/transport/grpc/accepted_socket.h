// A connection that has been handed to gRPC, which closes it without telling anyone.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_ACCEPTED_SOCKET_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_ACCEPTED_SOCKET_H_

#include <sys/types.h>

#include "service/base/file_descriptor.h"

namespace expertd::service {

// It does not own the descriptor, whose number may since have been reused. It knows the socket by
// its inode.
class AcceptedSocket {
 public:
  explicit AcceptedSocket(int fd);

  // For a Unix socket: finds the process that connected, as far as the kernel tells.
  void WatchProcess();
  // Never true of a live process, even a stopped one, nor of one that could not be found.
  bool ProcessHasEnded() const;

  int fd() const { return fd_; }
  bool IsOpen() const { return IsAt(fd_); }
  // gRPC then reads the end of file, and ends the connection's calls and leases.
  void ShutDown() const;

 private:
  bool IsAt(int fd) const;

  int fd_;
  ino_t inode_ = 0;
  pid_t pid_ = 0;  // 0 for a process outside the daemon's pid namespace.
  FileDescriptor pidfd_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_ACCEPTED_SOCKET_H_
