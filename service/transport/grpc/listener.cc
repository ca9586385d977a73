#include "service/transport/grpc/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/descriptors.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

constexpr std::chrono::milliseconds kTendConnectionsEvery{500};
constexpr std::chrono::milliseconds kRetryAcceptAfter{10};
// A listener whose accepts have failed for so long counts as dead.
constexpr std::chrono::seconds kDeadAfter{3};
constexpr std::chrono::seconds kWarnEvery{10};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(std::vector<Endpoint>& endpoints,
                                                          Options options) {
  std::unique_ptr<Listener> listener(new Listener(endpoints, std::move(options)));
  if (!listener->stop_.valid()) return absl::ErrnoToStatus(errno, "cannot listen");
  for (Endpoint& endpoint : endpoints) EXPERTD_RETURN_IF_ERROR(endpoint.Listen());
  EXPERTD_ASSIGN_OR_RETURN(listener->thread_,
                           StartThread("accepting connections", &Listener::Run, listener.get()));
  return listener;
}

Listener::Listener(std::vector<Endpoint>& endpoints, Options options)
    : endpoints_(endpoints), options_(std::move(options)), stop_(eventfd(0, EFD_CLOEXEC)) {}

Listener::~Listener() {
  eventfd_write(stop_.get(), 1);
  if (thread_.joinable()) thread_.join();
  for (Endpoint& endpoint : endpoints_) endpoint.Close();
}

void Listener::Run() {
  std::vector<pollfd> watched;
  std::vector<const Endpoint*> owners;
  for (const Endpoint& endpoint : endpoints_) {
    for (const FileDescriptor& socket : endpoint.sockets()) {
      watched.push_back({socket.get(), POLLIN});
      owners.push_back(&endpoint);
    }
  }
  watched.push_back({stop_.get(), POLLIN});
  for (Clock::time_point tended; watched.back().revents == 0;) {
    absl::Status accepting;
    if (poll(watched.data(), watched.size(), kTendConnectionsEvery.count()) < 0)
      accepting = absl::ErrnoToStatus(errno, "cannot wait for connections");
    for (size_t i = 0; i < owners.size(); ++i) {
      if (watched[i].revents != 0) accepting.Update(Accept(*owners[i], watched[i].fd));
    }
    if (accepting.ok()) {
      accepted_ = Clock::now();
    } else {
      std::this_thread::sleep_for(kRetryAcceptAfter);  // The socket stays readable.
    }
    if (Clock::now() - tended < kTendConnectionsEvery) continue;
    tended = Clock::now();
    TendConnections();
    Report(accepting);
  }
}

absl::Status Listener::Accept(const Endpoint& endpoint, int listener) {
  const int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (fd < 0) {
    const int error = errno;
    if (error == EAGAIN || error == ECONNABORTED || error == EINTR) return absl::OkStatus();
    return absl::ErrnoToStatus(error, absl::StrCat("cannot accept on ", endpoint.Address()));
  }
  if (!Admit(endpoint, fd)) {
    close(fd);
    return absl::OkStatus();
  }
  if (const int on = 1; !endpoint.local()) setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  options_.serve(endpoint, fd);
  return absl::OkStatus();
}

bool Listener::Admit(const Endpoint& endpoint, int fd) {
  connections_.remove_if([fd](const AcceptedSocket& earlier) { return earlier.fd() == fd; });
  if (options_.uses_reserve) {
    TendConnections();
    if (connections_.size() >= DescriptorReserve() / 4) {
      connections_.front().ShutDown();
      connections_.pop_front();
    }
    connections_.emplace_back(fd);
    return true;
  }
  if (const absl::Status full = CheckOutsideReserve(fd); !full.ok()) {
    if (warned_ && Clock::now() - *warned_ < kWarnEvery) return false;
    warned_ = Clock::now();
    spdlog::warn("connections to {} are refused: {}", endpoint.Address(),
                 std::string(full.message()));
    return false;
  }
  if (endpoint.local()) connections_.emplace_back(fd).WatchProcess();
  return true;
}

void Listener::TendConnections() {
  connections_.remove_if([](const AcceptedSocket& connection) { return !connection.IsOpen(); });
  for (const AcceptedSocket& connection : connections_) {
    if (connection.ProcessHasEnded()) connection.ShutDown();
  }
}

void Listener::Report(const absl::Status& accepting) {
  absl::Status status = Clock::now() - accepted_ < kDeadAfter ? absl::OkStatus() : accepting;
  for (const Endpoint& endpoint : endpoints_) status.Update(endpoint.CheckFiles());
  if (std::exchange(reachable_, status.ok()) == status.ok()) return;
  if (status.ok()) {
    spdlog::info("clients can connect again");
  } else {
    spdlog::error("clients cannot connect: {}", std::string(status.message()));
  }
  if (options_.on_change) options_.on_change(reachable_);
}

}  // namespace expertd::service
