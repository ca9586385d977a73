// Abseil keeps only the last value of a flag that is given twice, and says nothing.

#ifndef EXPERTD_COMMON_REPEATED_FLAGS_H_
#define EXPERTD_COMMON_REPEATED_FLAGS_H_

#include <set>
#include <string>
#include <string_view>

#include "absl/flags/reflection.h"

namespace expertd {

// The names of the flags that the command line has more than once.
inline std::set<std::string> RepeatedFlags(int argc, char** argv) {
  std::set<std::string> seen, repeated;
  for (int i = 1; i < argc && argv[i] != std::string_view("--"); ++i) {
    std::string_view word = argv[i];
    if (!word.starts_with('-')) continue;
    word.remove_prefix(word.starts_with("--") ? 2 : 1);
    std::string name(word.substr(0, word.find('=')));
    if (absl::FindCommandLineFlag(name) == nullptr && name.starts_with("no")) name.erase(0, 2);
    if (absl::FindCommandLineFlag(name) == nullptr || name == "flagfile") continue;
    if (!seen.insert(name).second) repeated.insert(name);
  }
  return repeated;
}

}  // namespace expertd

#endif  // EXPERTD_COMMON_REPEATED_FLAGS_H_
