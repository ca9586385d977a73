#include "expertd/daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/base/interrupt.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/mapped/graph_keeper.h"

namespace expertd {
inline namespace api {
namespace {

namespace fs = std::filesystem;

constexpr int kParentFd = 3;

std::string FindExecutable(const LaunchOptions& options) {
  if (!options.executable.empty()) return options.executable;
  std::error_code ignored;
  const fs::path sibling = fs::read_symlink("/proc/self/exe", ignored).replace_filename("expertd");
  return fs::is_regular_file(sibling, ignored) ? sibling.string() : "expertd";
}

// In /tmp if the temporary folder could not be part of an address.
absl::StatusOr<std::string> MakePrivateFolder() {
  constexpr size_t kLongestParent = 70;  // A socket's whole path has at most 107 bytes.
  std::error_code ignored;
  std::string parent = fs::temp_directory_path(ignored);
  if (!parent.starts_with('/') || parent.size() > kLongestParent ||
      parent.find_first_of(",%?#") != std::string::npos) {
    parent = "/tmp";
  }
  std::string folder = fs::path(parent) / "expertd-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot make a folder in ", parent));
  }
  return folder;
}

std::vector<std::string> CommandLine(const LaunchOptions& options, const std::string& folder) {
  std::string listen = absl::StrCat("--listen=unix:", folder, "/expertd.sock");
  for (const std::string& address : options.listen) absl::StrAppend(&listen, ",", address);
  std::vector<std::string> words = {FindExecutable(options), listen,
                                    absl::StrCat("--parent_fd=", kParentFd)};
  if (options.devices != "auto") words.push_back(absl::StrCat("--devices=", options.devices));
  if (!options.model.empty()) words.push_back(absl::StrCat("--model=", options.model));
  words.insert(words.end(), options.flags.begin(), options.flags.end());
  return words;
}

// The child has a session of its own, so that Ctrl-C at a prompt leaves it running.
absl::StatusOr<pid_t> Spawn(std::vector<std::string> words, int lifeline,
                            const std::string& log_file) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  };
  posix_spawn_file_actions_adddup2(&files, lifeline, kParentFd);
  posix_spawn_file_actions_addclosefrom_np(&files, kParentFd + 1);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (!log_file.empty()) {
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, log_file.c_str(),
                                     O_WRONLY | O_CREAT | O_APPEND, 0666);
  }
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);

  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  pid_t pid = 0;
  if (const int error = posix_spawnp(&pid, argv[0], &files, &attributes, argv.data(), environ)) {
    return absl::ErrnoToStatus(
        error,
        absl::StrCat("cannot run ", words[0], log_file.empty() ? "" : " with the log ", log_file));
  }
  return pid;
}

// What the daemon writes up to its first newline, or to its end.
absl::StatusOr<std::string> ReadGreeting(int fd, const LaunchOptions& options) {
  const absl::Time deadline = absl::Now() + options.timeout;
  std::string text;
  while (!text.ends_with('\n')) {
    EXPERTD_CLIENT_TRY(CheckInterrupt());
    if (options.cancelled && options.cancelled()) return absl::CancelledError("launch cancelled");
    if (absl::Now() >= deadline) {
      return absl::DeadlineExceededError(
          absl::StrCat("expertd was not serving after ", absl::FormatDuration(options.timeout)));
    }
    pollfd readable = {.fd = fd, .events = POLLIN};
    if (poll(&readable, 1, 100) <= 0) continue;
    char buffer[4096];
    const ssize_t bytes = TEMP_FAILURE_RETRY(read(fd, buffer, sizeof buffer));
    if (bytes <= 0) return text;
    text.append(buffer, bytes);
  }
  text.pop_back();
  return text;
}

}  // namespace

class Daemon::Process {
 public:
  explicit Process(std::string folder) : folder_(std::move(folder)) {}

  ~Process() {
    if (owner_.forked()) return;
    Stop(absl::ZeroDuration()).IgnoreError();
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  absl::Status Start(const LaunchOptions& options) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
      return absl::ErrnoToStatus(errno, "cannot make a socket for the daemon");
    }
    lifeline_.emplace(ends[0]);
    const UnsharedFd theirs(ends[1]);
    const absl::StatusOr<pid_t> pid =
        Spawn(CommandLine(options, folder_), theirs.get(), options.log_file);
    pid_ = pid.value_or(0);
    return pid.status();
  }

  absl::Status Stop(absl::Duration grace) {
    if (pid_ == 0 || owner_.forked()) return absl::OkStatus();
    lifeline_.reset();
    const pid_t pid = std::exchange(pid_, 0);
    const absl::Time deadline = absl::Now() + grace;
    // It stays 0 if the program reaps its children itself.
    int status = 0;
    while (waitpid(pid, &status, WNOHANG) == 0) {
      if (absl::Now() >= deadline || Interrupted()) {
        kill(pid, SIGKILL);
        TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
        return absl::DeadlineExceededError(
            absl::StrCat("expertd was killed: still running after ", absl::FormatDuration(grace)));
      }
      absl::SleepFor(absl::Milliseconds(2));
    }
    if (status == 0) return absl::OkStatus();
    return absl::InternalError(
        WIFEXITED(status) ? absl::StrCat("expertd exited with status ", WEXITSTATUS(status))
                          : absl::StrCat("expertd was ended by signal ", WTERMSIG(status)));
  }

  pid_t pid() const { return pid_; }
  int lifeline() const { return lifeline_->get(); }

 private:
  const ProcessMark owner_;
  const std::string folder_;
  std::optional<UnsharedFd> lifeline_;  // The daemon stops when it is closed.
  pid_t pid_ = 0;
};

absl::StatusOr<Daemon> Daemon::Launch(const LaunchOptions& options) {
  GraphKeeper::OfLayers().Sweep();  // An earlier daemon's weights may take the room that it needs.
  absl::StatusOr<std::string> folder = MakePrivateFolder();
  if (!folder.ok()) return folder.status();
  auto process = std::make_unique<Process>(*std::move(folder));
  EXPERTD_CLIENT_TRY(process->Start(options));
  const absl::StatusOr<std::string> greeting = ReadGreeting(process->lifeline(), options);
  if (!greeting.ok()) return greeting.status();

  absl::string_view text = *greeting;
  if (absl::ConsumePrefix(&text, "ready ")) {
    Daemon daemon;
    daemon.addresses_ = absl::StrSplit(text, ',');
    daemon.pid_ = process->pid();
    daemon.process_ = std::move(process);
    return daemon;
  }
  const absl::Status end = process->Stop(absl::Seconds(30));
  if (absl::ConsumePrefix(&text, "error ")) {
    return absl::FailedPreconditionError(absl::StrCat("expertd could not start: ", text));
  }
  return absl::FailedPreconditionError(
      absl::StrCat(end.ok() ? "expertd exited" : end.message(), " before it was serving; see ",
                   options.log_file.empty() ? "its standard error" : options.log_file));
}

Daemon::Daemon() = default;

Daemon::Daemon(Daemon&& other) noexcept = default;

Daemon& Daemon::operator=(Daemon&& other) noexcept {
  if (this != &other) {
    Stop().IgnoreError();
    process_ = std::move(other.process_);
    addresses_ = std::move(other.addresses_);
    pid_ = other.pid_;
  }
  return *this;
}

Daemon::~Daemon() { Stop().IgnoreError(); }

absl::Status Daemon::Stop(absl::Duration grace) {
  const std::unique_ptr<Process> process = std::move(process_);
  return process ? process->Stop(grace) : absl::OkStatus();
}

}  // namespace api
}  // namespace expertd
