#include "service/checkpoint/files/hub_cache.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;

bool IsWordCharacter(char c) { return absl::ascii_isalnum(c) || c == '_'; }

// One half of ORG/NAME, by the Hub's rules.
bool IsHubWord(const std::string& word) {
  constexpr size_t kLongest = 96;
  const auto allowed = [](char c) { return IsWordCharacter(c) || c == '-' || c == '.'; };
  return !word.empty() && word.size() <= kLongest && std::ranges::all_of(word, allowed) &&
         IsWordCharacter(word.front()) && IsWordCharacter(word.back()) &&
         !absl::StrContains(word, "--") && !absl::StrContains(word, "..");
}

std::optional<std::string> EnvironmentVariable(const std::string& name) {
  const char* const value = std::getenv(name.c_str());
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

// As Python's os.path.expanduser: a leading ~ or ~USER becomes the home folder, if there is one.
std::string ExpandUser(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  std::optional<std::string> home = user.empty() ? EnvironmentVariable("HOME") : std::nullopt;
  if (!home) {
    const passwd* const entry = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
    if (entry == nullptr) return path;
    home = entry->pw_dir;
  }
  return *home + path.substr(end);
}

// As Python's os.path.expandvars: $NAME and ${NAME} become the variable's value, if it is set.
std::string ExpandVariables(std::string path) {
  for (size_t at = 0; (at = path.find('$', at)) != std::string::npos;) {
    const bool braced = path[at + 1] == '{';
    const size_t begin = at + 1 + braced;
    const size_t end =
        braced ? path.find('}', begin)
               : std::find_if_not(path.begin() + begin, path.end(), IsWordCharacter) - path.begin();
    const std::optional<std::string> value =
        end == std::string::npos ? std::nullopt
                                 : EnvironmentVariable(path.substr(begin, end - begin));
    if (value) path.replace(at, end + braced - at, *value);
    at += value ? value->size() : 1;
  }
  return path;
}

// What huggingface_hub.constants.HF_HUB_CACHE is. As there, a variable that is empty counts as set.
fs::path HubCache() {
  const auto expand = [](const std::string& path) { return ExpandVariables(ExpandUser(path)); };
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const std::optional<std::string> cache = EnvironmentVariable(name)) return expand(*cache);
  }
  const fs::path caches = EnvironmentVariable("XDG_CACHE_HOME").value_or("~/.cache");
  return fs::path(expand(EnvironmentVariable("HF_HOME").value_or(caches / "huggingface"))) / "hub";
}

}  // namespace

absl::StatusOr<fs::path> LocateModel(const std::string& model) {
  const std::vector<std::string> halves = absl::StrSplit(model, '/');
  std::error_code error;
  if (halves.size() != 2 || !std::ranges::all_of(halves, IsHubWord) || fs::exists(model, error)) {
    return fs::path(model);
  }
  const fs::path cache = HubCache();
  fs::path repository = cache / absl::StrCat("models--", halves[0], "--", halves[1]);
  if (fs::is_directory(repository / "snapshots", error)) return repository;
  if (error && error != std::errc::no_such_file_or_directory) {
    return absl::ErrnoToStatus(error.value(), repository.string());
  }
  return absl::NotFoundError(
      absl::StrCat(model, " is not a folder, nor a model in the Hub's cache ", cache.string(),
                   "; `hf download ", model, "` fetches it, and HF_HUB_CACHE names another cache"));
}

}  // namespace expertd::service
