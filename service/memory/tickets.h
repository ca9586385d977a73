// Handing the descriptor of a region, or of a layer's weights, to a local client, which gRPC cannot
// do.

#ifndef EXPERTD_SERVICE_MEMORY_TICKETS_H_
#define EXPERTD_SERVICE_MEMORY_TICKETS_H_

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "service/base/file_descriptor.h"

namespace expertd::service {

// One-time claims on descriptors. Safe to use from several threads.
class Tickets {
 public:
  struct Claim {
    std::weak_ptr<const void> owner;  // It keeps `fd` open.
    int fd = -1;
    // Optional: takes over the connection on which the ticket was redeemed.
    std::function<void(FileDescriptor)> adopt;
    // Optional: the ticket then lapses after a few seconds, and this frees what it stood for.
    std::function<void()> lapse;
  };

  std::string Issue(Claim claim);
  // Empty for a ticket that is unknown or used.
  Claim Redeem(const std::string& ticket);
  void EndExpired();

 private:
  struct Entry {
    Claim claim;
    std::chrono::steady_clock::time_point issued = std::chrono::steady_clock::now();
  };

  std::mutex mutex_;
  std::map<std::string, Entry> tickets_;  // Guarded by mutex_.
};

// A thread that trades tickets for descriptors, as memory.proto describes.
class TicketServer {
 public:
  // `listener` is a listening, non-blocking SOCK_SEQPACKET socket. It is left listening, as that
  // keeps another daemon off the path until this one has removed its sockets.
  TicketServer(int listener, Tickets& tickets);
  ~TicketServer();

  absl::Status Start();

 private:
  void Run();
  void Answer(FileDescriptor connection);

  const int listener_;
  Tickets& tickets_;
  const FileDescriptor stop_;  // An eventfd.
  std::jthread thread_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MEMORY_TICKETS_H_
