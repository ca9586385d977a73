// The HTTP port that Prometheus scrapes. prometheus-cpp has a server, but Debian builds the library
// beneath it without IPv6.

#ifndef EXPERTD_SERVICE_MAIN_METRICS_PORT_H_
#define EXPERTD_SERVICE_MAIN_METRICS_PORT_H_

#include <list>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "service/base/file_descriptor.h"
#include "service/observe/metrics.h"
#include "service/transport/grpc/endpoint.h"

namespace expertd::service {

// Answers one GET /metrics on each connection. Its one thread never waits for a client, and a
// connection too many ends the oldest, so clients that stall keep nobody out.
class MetricsPort {
 public:
  // `address` is HOST:PORT. `metrics` outlives the result.
  static absl::StatusOr<std::unique_ptr<MetricsPort>> Start(const std::string& address,
                                                            const Metrics& metrics);
  ~MetricsPort();

  int port() const { return endpoints_.front().port(); }

 private:
  struct Scrape {
    FileDescriptor socket;
    std::string request;
    std::string response;  // Empty until the request's headers have ended.
    size_t sent = 0;
  };

  explicit MetricsPort(const Metrics& metrics);

  void Run();
  void Accept(int listener);
  // Reads or writes what the socket allows now. False once the connection is to be closed.
  bool Advance(Scrape& scrape) const;
  std::string Respond(const std::string& request) const;

  const Metrics& metrics_;
  const FileDescriptor stop_;  // An eventfd.
  std::vector<Endpoint> endpoints_;
  std::list<Scrape> scrapes_;  // The oldest first.
  std::jthread thread_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_METRICS_PORT_H_
