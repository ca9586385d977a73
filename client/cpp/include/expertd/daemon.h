// A private daemon, run as a child process.

#ifndef EXPERTD_DAEMON_H_
#define EXPERTD_DAEMON_H_

#include <sys/types.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace expertd {
inline namespace api {

struct LaunchOptions {
  // By default `expertd` beside the running program, else on the PATH.
  std::string executable;
  std::string devices = "auto";
  std::string model;                // A checkpoint folder, optional. `flags` can name more.
  std::vector<std::string> listen;  // Further addresses, such as "127.0.0.1:0".
  std::vector<std::string> flags;   // Further arguments, such as "--name=value".
  std::string log_file;             // By default the daemon shares this process's stderr.
  absl::Duration timeout = absl::Minutes(30);  // To load the model and start serving.
  std::function<bool()> cancelled;             // Optional; asked ten times a second until then.
};

// The daemon listens in a folder that only this user can enter. It stops when this
// handle goes, or when this process ends in any way.
class Daemon {
 public:
  // Returns once the daemon is serving, or with the reason why it could not start.
  static absl::StatusOr<Daemon> Launch(const LaunchOptions& options = {});

  Daemon();
  Daemon(Daemon&& other) noexcept;
  Daemon& operator=(Daemon&& other) noexcept;
  ~Daemon();

  // The private Unix socket.
  std::string address() const { return addresses_.empty() ? "" : addresses_.front(); }
  // That, then LaunchOptions::listen with the ports that were chosen.
  const std::vector<std::string>& addresses() const { return addresses_; }
  pid_t pid() const { return pid_; }

  // Asks the daemon to stop and waits; kills it after `grace`. OK if it exited with
  // status 0, or if it was stopped before.
  absl::Status Stop(absl::Duration grace = absl::Seconds(30));

 private:
  class Process;

  std::unique_ptr<Process> process_;
  std::vector<std::string> addresses_;
  pid_t pid_ = 0;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_DAEMON_H_
