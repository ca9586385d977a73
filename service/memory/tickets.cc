#include "service/memory/tickets.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <chrono>
#include <vector>

#include "common/local_sockets.h"
#include "service/base/descriptors.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "service/memory/lease.h"

namespace expertd::service {
namespace {

constexpr std::chrono::seconds kLapse{5};

}  // namespace

std::string Tickets::Issue(Claim claim) {
  const std::lock_guard lock(mutex_);
  std::erase_if(tickets_, [](const auto& entry) { return entry.second.claim.owner.expired(); });
  return tickets_.emplace(RandomToken(), Entry{std::move(claim)}).first->first;
}

Tickets::Claim Tickets::Redeem(const std::string& ticket) {
  const std::lock_guard lock(mutex_);
  const auto entry = tickets_.extract(ticket);
  return entry ? entry.mapped().claim : Claim();
}

void Tickets::EndExpired() {
  std::vector<std::function<void()>> lapsed;
  const auto oldest = std::chrono::steady_clock::now() - kLapse;
  std::unique_lock lock(mutex_);
  std::erase_if(tickets_, [&](const auto& ticket) {
    const auto& [claim, issued] = ticket.second;
    if (!claim.lapse || issued > oldest) return false;
    lapsed.push_back(claim.lapse);
    return true;
  });
  lock.unlock();
  for (const auto& lapse : lapsed) lapse();
}

TicketServer::TicketServer(int listener, Tickets& tickets)
    : listener_(listener), tickets_(tickets), stop_(eventfd(0, EFD_CLOEXEC)) {}

TicketServer::~TicketServer() { eventfd_write(stop_.get(), 1); }

absl::Status TicketServer::Start() {
  if (!stop_.valid()) return absl::ResourceExhaustedError("no descriptor is left to serve tickets");
  EXPERTD_ASSIGN_OR_RETURN(thread_, StartThread("tickets", [this] { Run(); }));
  return absl::OkStatus();
}

void TicketServer::Run() {
  // The most connections that may not have sent a ticket yet. Past that, the oldest is dropped.
  const size_t most_waiting = DescriptorReserve() / 4;
  std::vector<FileDescriptor> waiting;
  while (true) {
    std::vector<pollfd> watched;
    watched.reserve(waiting.size() + 2);
    for (const FileDescriptor& connection : waiting) watched.push_back({connection.get(), POLLIN});
    watched.push_back({stop_.get(), POLLIN});
    watched.push_back({listener_, POLLIN});
    if (poll(watched.data(), watched.size(), -1) <= 0) continue;
    if (watched[waiting.size()].revents != 0) return;

    for (size_t i = waiting.size(); i-- > 0;) {
      if (watched[i].revents == 0) continue;
      Answer(std::move(waiting[i]));
      waiting.erase(waiting.begin() + i);
    }
    if (watched.back().revents == 0) continue;
    FileDescriptor connection(accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!connection.valid()) {  // Out of descriptors: the listener stays readable.
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      continue;
    }
    if (waiting.size() == most_waiting) waiting.erase(waiting.begin());
    waiting.push_back(std::move(connection));
  }
}

void TicketServer::Answer(FileDescriptor connection) {
  char ticket[64];
  const ssize_t length = recv(connection.get(), ticket, sizeof ticket, 0);
  if (length < 0) return;
  const Tickets::Claim claim = tickets_.Redeem(std::string(ticket, length));
  const std::shared_ptr<const void> owner = claim.owner.lock();
  const char refused = owner == nullptr;
  SendWithDescriptor(connection.get(), {&refused, 1}, owner == nullptr ? -1 : claim.fd);
  if (owner != nullptr && claim.adopt) claim.adopt(std::move(connection));
}

}  // namespace expertd::service
