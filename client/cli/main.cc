// expertctl: asks a daemon about itself, changes its models, routes logits and times calls.

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/commands.h"
#include "client/cli/doctor/doctor.h"
#include "client/cli/experts.h"
#include "client/cli/help.h"
#include "client/cli/print.h"
#include "client/cli/selftest.h"
#include "common/flag_names.h"

ABSL_FLAG(std::string, address, expertd::DefaultAddress(),
          "The daemon: unix:PATH or HOST:PORT; or a list of shards");
ABSL_FLAG(std::string, tls_ca, "",
          "Turns TLS on: the PEM file of who signed the daemon's certificate");
ABSL_FLAG(std::string, tls_cert, "", "This client's PEM certificate");
ABSL_FLAG(std::string, tls_key, "", "Its PEM key");
ABSL_FLAG(bool, json, false, "Print one JSON document");
ABSL_FLAG(std::optional<absl::Duration>, timeout, std::nullopt,
          "The limit of each call; by default 60s, 5s for doctor, and none for load and unload");
ABSL_FLAG(int64_t, k, 8, "Experts per token");
ABSL_FLAG(std::string, device, "", "Where to run, such as cuda:0");
ABSL_FLAG(std::string, model, "", "Which model, if the daemon has several");
ABSL_FLAG(std::optional<int64_t>, layer, std::nullopt,
          "One layer: experts lists its experts, and bench times it in place of the first");
// The command that pip installs sets the variable to its own interpreter.
ABSL_FLAG(std::string, python,
          std::getenv("EXPERTCTL_PYTHON") ? std::getenv("EXPERTCTL_PYTHON") : "python3",
          "The interpreter that frontends run in");

namespace expertd::cli {
namespace {

template <typename T>
absl::Status Show(Format format, const absl::StatusOr<T>& result) {
  if (result.ok()) Print(format, *result);
  return result.status();
}

absl::Status ChangeModels(const Client& client, Format format, const std::string& command,
                          const std::string& name, absl::Duration timeout) {
  if (command == "load") {
    const absl::StatusOr<ModelInfo> model = client.LoadModel(name, timeout);
    if (model.ok()) Print(format, std::vector{*model});
    return model.status();
  }
  absl::Status status = client.UnloadModel(name, timeout);
  if (status.ok()) PrintUnloaded(format, name);
  return status;
}

absl::Status Run(const std::vector<std::string>& words) {
  if (absl::Status usage = CheckUsage(words); !usage.ok()) return usage;
  const std::string& command = words[0];
  const Format format = absl::GetFlag(FLAGS_json) ? Format::kJson : Format::kText;
  const std::optional<absl::Duration> stated = absl::GetFlag(FLAGS_timeout);
  const absl::Duration timeout = stated.value_or(absl::Seconds(command == "doctor" ? 5 : 60));
  ClientOptions options = {.address = absl::GetFlag(FLAGS_address),
                           .timeout = timeout,
                           .connect_timeout = timeout,
                           .tls = {absl::GetFlag(FLAGS_tls_ca), absl::GetFlag(FLAGS_tls_cert),
                                   absl::GetFlag(FLAGS_tls_key)},
                           .alone = true};
  if (command == "route") return Show(format, RouteFile(options, words[1]));
  if (command == "selftest") return SelfTest(options, format, words.size() == 2 ? words[1] : "");

  options.lease = false;
  if (command == "doctor") return Doctor(options, absl::GetFlag(FLAGS_python), format);
  const absl::StatusOr<Client> client = Client::Connect(options);
  if (command == "health") {
    absl::Status health = client.ok() ? client->CheckHealth() : client.status();
    PrintHealth(format, options.address, health);
    return health;
  }
  if (!client.ok()) return client.status();
  if (command == "devices") return Show(format, client->ListDevices());
  if (command == "models") return Show(format, client->ListModels());
  if (command == "experts") return Show(format, ReadExpertUse(*client));
  if (command == "load" || command == "unload") {
    return ChangeModels(*client, format, command, words[1],
                        stated.value_or(absl::InfiniteDuration()));
  }
  if (command == "top") {
    return Top(*client, [format](const Load& load) {
      Print(format, load);
      return std::fflush(stdout) == 0;
    });
  }
  std::vector<Timing> timings;
  absl::Status status = Bench(*client, options, timings);
  if (!timings.empty()) Print(format, timings);
  return status;
}

}  // namespace
}  // namespace expertd::cli

int main(int argc, char** argv) {
  // Debian's Abseil otherwise updates a global graph on each of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  absl::SetProgramUsageMessage("expertctl COMMAND [FLAGS]");
  absl::SetFlagsUsageConfig(
      {.contains_help_flags =
           [](absl::string_view file) { return absl::StrContains(file, "cli/"); },
       .version_string = [] { return "expertctl " EXPERTD_VERSION "\n"; }});
  const bool help = expertd::cli::TakeHelpFlag(argc, argv);
  const std::set<std::string> repeated = expertd::NormaliseFlagNames(argc, argv);
  const std::vector<char*> rest = absl::ParseCommandLine(argc, argv);
  const std::vector<std::string> words(rest.begin() + 1, rest.end());
  for (const std::string& name : repeated) {
    absl::FPrintF(stderr, "expertctl: --%s is given more than once, and only the last counts\n",
                  name);
  }
  absl::Status status = help ? expertd::cli::PrintHelp(words) : expertd::cli::Run(words);
  if (std::fflush(stdout) != 0 || std::ferror(stdout)) {
    status.Update(absl::ErrnoToStatus(errno, "cannot write the output"));
  }
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "expertctl: %s: %s\n", absl::StatusCodeToString(status.code()),
                status.message());
  return 1;
}
