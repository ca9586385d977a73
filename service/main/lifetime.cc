#include "service/main/lifetime.h"

#include <fcntl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "absl/strings/str_replace.h"
#include "service/base/threads.h"
#include "spdlog/spdlog.h"

namespace expertd::service {
namespace {

bool AnyReady(std::array<pollfd, 2> watched, int timeout_ms) {
  return poll(watched.data(), watched.size(), timeout_ms) > 0;
}

}  // namespace

Lifetime::Lifetime(int parent_fd) : parent_(parent_fd) {
  // Whoever reads the log may go first.
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  signals_ = FileDescriptor(signalfd(-1, &signals, SFD_CLOEXEC));
  fcntl(parent_.get(), F_SETFD, FD_CLOEXEC);
}

std::array<pollfd, 2> Lifetime::StopCauses() const {
  return {{{signals_.get(), POLLIN}, {parent_.get(), POLLRDHUP}}};
}

bool Lifetime::StopRequested() const { return AnyReady(StopCauses(), 0); }

void Lifetime::WaitForStop() const {
  while (!AnyReady(StopCauses(), -1)) continue;
}

absl::Status Lifetime::LimitStopTo(std::chrono::seconds limit) const {
  // The thread outlives this object.
  const auto enforce = [limit, causes = StopCauses(), logger = spdlog::default_logger()] {
    while (!AnyReady(causes, -1)) continue;
    std::this_thread::sleep_for(limit);
    logger->error("the daemon has not stopped after {} s", limit.count());
    std::_Exit(EXIT_FAILURE);
  };
  absl::StatusOr<std::jthread> thread = StartThread("a watchdog", enforce);
  if (thread.ok()) thread->detach();
  return thread.status();
}

void Lifetime::Fail(const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  failure_.Update(cause);
  kill(getpid(), SIGTERM);
}

absl::Status Lifetime::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Lifetime::TellParent(const std::string& line) const {
  if (!parent_.valid()) return;
  const std::string text = absl::StrReplaceAll(line, {{"\n", " "}}) + "\n";
  send(parent_.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

}  // namespace expertd::service
