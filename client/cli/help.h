// The list of commands, and each one's help.

#ifndef EXPERTD_CLIENT_CLI_HELP_H_
#define EXPERTD_CLIENT_CLI_HELP_H_

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace expertd::cli {

// Removes --help and -h, and says whether there was one. Abseil would list every command's flags.
bool TakeHelpFlag(int& argc, char** argv);

// `words` are the arguments that are no flags. OK if they are a command with its operands.
absl::Status CheckUsage(const std::vector<std::string>& words);

// The flags of the command that `words` begin with; or without one, the commands.
absl::Status PrintHelp(const std::vector<std::string>& words);

}  // namespace expertd::cli

#endif  // EXPERTD_CLIENT_CLI_HELP_H_
