#include "client/cli/doctor/frontends.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/cli/base/output.h"

namespace expertd::cli {
namespace {

// The last line that the package's expertd._doctor prints, or that Python prints if it cannot.
absl::StatusOr<std::string> AskPython(std::string python) {
  std::string option = "-c";
  // Without the working directory, which -c puts on the path as "".
  std::string program =
      "import sys; sys.path[:] = filter(None, sys.path); "
      "from expertd import _doctor; _doctor.main()";
  char* const argv[] = {python.data(), option.data(), program.data(), nullptr};
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  const absl::Cleanup close_reader = [&] { close(ends[0]); };
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, ends[1], STDERR_FILENO);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, argv[0], &files, nullptr, argv, environ);
  posix_spawn_file_actions_destroy(&files);
  close(ends[1]);
  if (error != 0) return absl::ErrnoToStatus(error, "it does not start");
  std::string output;
  char buffer[4096];
  for (ssize_t bytes; (bytes = TEMP_FAILURE_RETRY(read(ends[0], buffer, sizeof buffer))) > 0;)
    output.append(buffer, bytes);
  TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
  absl::StripTrailingAsciiWhitespace(&output);
  return output.substr(output.rfind('\n') + 1);
}

std::string TextAt(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

}  // namespace

void CheckFrontends(const std::string& python, const std::set<std::string>& daemon_versions,
                    Findings& findings) {
  const absl::StatusOr<std::string> line = AskPython(python);
  const Json answer = Json::parse(line.value_or(""), nullptr, /*allow_exceptions=*/false);
  const std::string version = TextAt(answer, "version");
  if (version.empty()) {
    findings.push_back({"frontend", Verdict::kWarning,
                        absl::StrCat(python, " has no working expertd package of this release: ",
                                     line.ok() ? *line : line.status().message()),
                        "Install it beside vLLM or transformers, or name their interpreter in "
                        "--python. A machine with only a daemon needs none"});
    return;
  }
  Finding package = {"frontend", Verdict::kOk, absl::StrCat(python, " has expertd ", version)};
  for (const std::string& other : daemon_versions) {
    if (other == version) continue;
    package.verdict = Verdict::kFailure;
    absl::StrAppend(&package.found, ", but a daemon is ", other);
    package.advice = "Install one release for both, and restart the daemon and then the frontends";
  }
  findings.push_back(std::move(package));
  for (const Json& each : answer.value("findings", Json::array())) {
    const std::string verdict = TextAt(each, "verdict");
    findings.push_back({"frontend",
                        verdict == "ok"        ? Verdict::kOk
                        : verdict == "failure" ? Verdict::kFailure
                                               : Verdict::kWarning,
                        TextAt(each, "found"), TextAt(each, "advice")});
  }
}

}  // namespace expertd::cli
