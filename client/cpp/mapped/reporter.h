// The thread of a client that maps layers. It tells the daemon each second what has run, which also
// introduces the client to a daemon that has restarted, and it answers for the Holder.

#ifndef EXPERTD_CLIENT_CPP_MAPPED_REPORTER_H_
#define EXPERTD_CLIENT_CPP_MAPPED_REPORTER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/mapped/holder.h"
#include "client/cpp/mapped/mapped_layer.h"

namespace expertd {
inline namespace api {

class Connection;

class Reporter {
 public:
  // `layers` is called from the thread, and only ever adds to its list.
  Reporter(Connection& connection, std::function<MappedLayers()> layers, uid_t daemon_user);
  // Sends the last report, after which the daemon may unload the models.
  ~Reporter();

  absl::Status Start();

 private:
  void Run(const std::stop_token& stop);
  void Report(bool last);

  Connection& connection_;
  const std::function<MappedLayers()> layers_;
  Holder holder_;
  std::vector<std::vector<uint64_t>> reported_;  // Each layer's counters, as the daemon knows them.
  std::unique_ptr<UnsharedFd> wakeup_;           // An eventfd.
  std::jthread thread_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_MAPPED_REPORTER_H_
