#include "service/checkpoint/files/folder.h"

#include <algorithm>
#include <fstream>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<fs::path> ChooseSnapshot(const fs::path& repository) {
  const fs::path snapshots = repository / "snapshots";
  if (std::string revision; std::ifstream(repository / "refs/main") >> revision) {
    return snapshots / revision;
  }
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(snapshots, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->is_directory(error)) found.push_back(entry->path());
  }
  if (found.size() == 1) return found.front();
  return absl::InvalidArgumentError(
      absl::StrCat(snapshots.string(), " has ", found.size(),
                   " revisions, and no refs/main picks one; name one"));
}

std::string ModelName(const fs::path& dir) {
  constexpr std::string_view kHubPrefix = "models--";
  const fs::path parent = dir.parent_path();
  const std::string repository = parent.parent_path().filename();
  if (parent.filename() != "snapshots" || !repository.starts_with(kHubPrefix)) {
    return dir.filename();
  }
  return absl::StrReplaceAll(repository.substr(kHubPrefix.size()), {{"--", "/"}});
}

}  // namespace

absl::StatusOr<ModelFolder> FindModelFolder(const fs::path& dir) {
  std::error_code error;
  // Links are not followed: the name that the user gave the folder is the one they expect.
  fs::path path = fs::absolute(dir, error);
  if (!fs::is_directory(path, error)) {
    return absl::NotFoundError(
        absl::StrCat(dir.string(),
                     " is not a folder; a model is a folder with config.json and safetensors files",
                     error ? " (" + error.message() + ")" : ""));
  }
  if (!fs::exists(path / "config.json", error) && fs::is_directory(path / "snapshots", error)) {
    EXPERTD_ASSIGN_OR_RETURN(path, ChooseSnapshot(path));
  }
  return ModelFolder{path, ModelName((path / "").lexically_normal().parent_path())};
}

bool LiesInside(const fs::path& root, const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
  return !error && std::ranges::mismatch(root, real).in1 == root.end();
}

}  // namespace expertd::service
