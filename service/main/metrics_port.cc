#include "service/main/metrics_port.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "service/base/descriptors.h"
#include "service/base/status.h"
#include "service/base/threads.h"

namespace expertd::service {
namespace {

constexpr size_t kMaxHeaderBytes = 16 << 10;
constexpr size_t kMaxScrapes = 16;  // Each may hold a copy of the page.

std::string HttpHeaders(absl::string_view status, size_t body_bytes) {
  return absl::StrCat("HTTP/1.1 ", status,
                      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8"
                      "\r\nAllow: GET, HEAD\r\nConnection: close\r\nContent-Length: ",
                      body_bytes, "\r\n\r\n");
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsPort>> MetricsPort::Start(const std::string& address,
                                                                const Metrics& metrics) {
  std::unique_ptr<MetricsPort> server(new MetricsPort(metrics));
  if (!server->stop_.valid()) return absl::ErrnoToStatus(errno, "cannot serve metrics");
  auto endpoints = Endpoint::Claim({.addresses = {address}, .beyond_loopback = true});
  const absl::Status status = endpoints.ok() ? endpoints->front().Listen() : endpoints.status();
  if (!status.ok())
    return absl::Status(status.code(), absl::StrCat("cannot serve metrics: ", status.message()));
  server->endpoints_ = *std::move(endpoints);
  EXPERTD_ASSIGN_OR_RETURN(server->thread_,
                           StartThread("metrics", &MetricsPort::Run, server.get()));
  return server;
}

MetricsPort::MetricsPort(const Metrics& metrics)
    : metrics_(metrics), stop_(eventfd(0, EFD_CLOEXEC)) {}

MetricsPort::~MetricsPort() { eventfd_write(stop_.get(), 1); }

void MetricsPort::Run() {
  const std::vector<FileDescriptor>& listeners = endpoints_.front().sockets();
  std::vector<pollfd> watched;
  do {
    watched.clear();
    for (const Scrape& scrape : scrapes_) {
      const int16_t awaited = scrape.response.empty() ? POLLIN : POLLOUT;
      watched.push_back({scrape.socket.get(), awaited});
    }
    for (const FileDescriptor& listener : listeners) watched.push_back({listener.get(), POLLIN});
    watched.push_back({stop_.get(), POLLIN});
    poll(watched.data(), watched.size(), -1);
    auto event = watched.begin();
    for (auto scrape = scrapes_.begin(); scrape != scrapes_.end(); ++event) {
      const bool open = event->revents == 0 || Advance(*scrape);
      scrape = open ? std::next(scrape) : scrapes_.erase(scrape);
    }
    for (; event != watched.end() - 1; ++event) {
      if (event->revents != 0) Accept(event->fd);
    }
  } while (watched.back().revents == 0);
}

void MetricsPort::Accept(int listener) {
  FileDescriptor socket(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid()) {
    // Without a free descriptor, the listener stays readable.
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return;
  }
  if (scrapes_.size() >= std::clamp<size_t>(DescriptorReserve() / 4, 1, kMaxScrapes))
    scrapes_.pop_front();
  scrapes_.push_back({std::move(socket)});
}

bool MetricsPort::Advance(Scrape& scrape) const {
  const int fd = scrape.socket.get();
  if (scrape.response.empty()) {
    char buffer[4096];
    const ssize_t bytes = recv(fd, buffer, sizeof buffer, 0);
    if (bytes <= 0) return bytes < 0 && errno == EAGAIN;
    scrape.request.append(buffer, bytes);
    if (!absl::StrContains(scrape.request, "\n\r\n") && !absl::StrContains(scrape.request, "\n\n"))
      return scrape.request.size() < kMaxHeaderBytes;
    scrape.response = Respond(scrape.request);
  }
  const ssize_t bytes = send(fd, scrape.response.data() + scrape.sent,
                             scrape.response.size() - scrape.sent, MSG_NOSIGNAL);
  if (bytes < 0) return errno == EAGAIN;
  scrape.sent += bytes;
  return scrape.sent < scrape.response.size();
}

std::string MetricsPort::Respond(const std::string& request) const {
  const std::vector<absl::string_view> words = absl::StrSplit(request, absl::MaxSplits(' ', 2));
  if (words.size() < 3) return HttpHeaders("400 Bad Request", 0);
  const absl::string_view method = words[0], path = words[1].substr(0, words[1].find('?'));
  if (method != "GET" && method != "HEAD") return HttpHeaders("405 Method Not Allowed", 0);
  if (path != "/metrics") return HttpHeaders("404 Not Found", 0);
  const std::string page = metrics_.Page();
  const std::string headers = HttpHeaders("200 OK", page.size());
  return method == "HEAD" ? headers : headers + page;
}

}  // namespace expertd::service
