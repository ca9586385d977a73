// What Abseil's parser lacks: dashes in flags' names, and a word about flags that are repeated.

#ifndef EXPERTD_COMMON_FLAG_NAMES_H_
#define EXPERTD_COMMON_FLAG_NAMES_H_

#include <algorithm>
#include <set>
#include <string>
#include <string_view>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/reflection.h"

namespace expertd {

// Call it before Abseil parses the command line. It rewrites --model-name to --model_name, in
// place, and returns the names of the flags that come more than once: Abseil keeps only the last.
inline std::set<std::string> NormaliseFlagNames(int argc, char** argv) {
  std::set<std::string> seen, repeated;
  for (int i = 1; i < argc && argv[i] != std::string_view("--"); ++i) {
    if (argv[i][0] != '-') continue;
    char* const text = argv[i] + (argv[i][1] == '-' ? 2 : 1);
    const std::string_view word = text;
    std::string name(word.substr(0, word.find('=')));
    std::ranges::replace(name, '-', '_');
    const absl::CommandLineFlag* flag = absl::FindCommandLineFlag(name);
    if (flag == nullptr && name.starts_with("no")) flag = absl::FindCommandLineFlag(name.substr(2));
    if (flag == nullptr) continue;  // Abseil's error repeats it as it was typed.
    std::ranges::copy(name, text);
    if (!flag->IsOfType<bool>() && name.size() == word.size()) ++i;  // Its value is the next word.
    if (name != "flagfile" && !seen.emplace(flag->Name()).second) repeated.emplace(flag->Name());
  }
  return repeated;
}

}  // namespace expertd

#endif  // EXPERTD_COMMON_FLAG_NAMES_H_
