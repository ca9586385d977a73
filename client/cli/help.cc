#include "client/cli/help.h"

#include <algorithm>
#include <string_view>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/reflection.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace expertd::cli {
namespace {

struct Command {
  const char* name;
  std::string_view operand;  // In brackets if it is optional.
  const char* summary;
  const char* flags = "";  // Its own, with spaces between.
};

constexpr char kCommonFlags[] = "address json timeout tls_ca tls_cert tls_key";

constexpr Command kCommands[] = {
    {"doctor", "", "Checks this machine, the daemon and the frontends, and says what to fix",
     "python"},
    {"health", "", "Says whether the daemon is serving"},
    {"devices", "", "Lists the daemon's devices"},
    {"models", "", "Lists its models, and where their layers lie"},
    {"load", "NAME", "Loads a folder of the daemon's --model_root"},
    {"unload", "NAME", "Frees a model, once its calls have ended"},
    {"route", "LOGITS.npy", "Picks each token's experts",
     "k device renormalize scoring bias bias_mode softcap rank_by_logits n_group topk_group "
     "group_scoring scale defer_scale expert_scale is_padding shared_slots input_ids tid2eid"},
    {"top", "", "Shows the load and the balance of the experts, until interrupted",
     "interval count"},
    {"experts", "", "Shows each expert's share of the tokens, and the expert caches",
     "model layer interval"},
    {"bench", "", "Times calls to the daemon",
     "ops tokens clients doors merge gap calls duration device experts k model layer"},
    {"selftest", "[CASES]", "Checks a device's results against the reference", "device"},
};

absl::StatusOr<const Command*> FindCommand(const std::string& name) {
  const Command* const found = std::ranges::find(kCommands, name, &Command::name);
  if (found != std::end(kCommands)) return found;
  return absl::InvalidArgumentError(
      absl::StrCat("there is no command '", name, "'; expertctl --help lists them"));
}

std::string Synopsis(const Command& command) {
  return absl::StrCat(command.name, command.operand.empty() ? "" : " ",
                      std::string(command.operand));
}

// Each flag with its default, and below that its text.
void PrintFlags(const char* names) {
  for (const absl::string_view name : absl::StrSplit(names, ' ')) {
    const absl::CommandLineFlag& flag = *absl::FindCommandLineFlag(name);
    const std::string value = flag.DefaultValue();
    const bool is_switch = flag.IsOfType<bool>() && value == "false";
    absl::PrintF("  --%s%s\n      %s\n", name, is_switch ? "" : "=" + value, flag.Help());
  }
}

}  // namespace

bool TakeHelpFlag(int& argc, char** argv) {
  char** const end = argv + argc;
  char** const operands = std::find(argv + 1, end, std::string_view("--"));
  char** const kept = std::remove_if(argv + 1, operands, [](std::string_view word) {
    return word == "--help" || word == "-help" || word == "-h";
  });
  if (kept == operands) return false;
  argc = static_cast<int>(std::copy(operands, end, kept) - argv);
  return true;
}

absl::Status CheckUsage(const std::vector<std::string>& words) {
  if (words.empty()) {
    return absl::InvalidArgumentError(
        "usage: expertctl COMMAND [FLAGS]; --help lists the commands");
  }
  const absl::StatusOr<const Command*> command = FindCommand(words[0]);
  if (!command.ok()) return command.status();
  const std::string_view operand = (*command)->operand;
  const size_t most = operand.empty() ? 1 : 2, least = operand.starts_with('[') ? 1 : most;
  if (words.size() >= least && words.size() <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("usage: expertctl ", Synopsis(**command), " [FLAGS]; --help lists the flags"));
}

absl::Status PrintHelp(const std::vector<std::string>& words) {
  if (words.empty()) {
    absl::PrintF("usage: expertctl COMMAND [FLAGS]\n\n");
    for (const Command& command : kCommands)
      absl::PrintF("  %-18s%s\n", Synopsis(command), command.summary);
    absl::PrintF("\nexpertctl COMMAND --help lists a command's own flags. All take these:\n\n");
    PrintFlags(kCommonFlags);
    return absl::OkStatus();
  }
  const absl::StatusOr<const Command*> found = FindCommand(words[0]);
  if (!found.ok()) return found.status();
  const Command& command = **found;
  absl::PrintF("usage: expertctl %s [FLAGS]\n\n%s.\n\n", Synopsis(command), command.summary);
  if (*command.flags != '\0') {
    PrintFlags(command.flags);
    absl::PrintF("\n");
  }
  absl::PrintF("expertctl --help lists the flags that all commands take.\n");
  return absl::OkStatus();
}

}  // namespace expertd::cli
