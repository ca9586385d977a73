// From the path that a user gives to the folder that holds config.json.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FILES_FOLDER_H_
#define EXPERTD_SERVICE_CHECKPOINT_FILES_FOLDER_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace expertd::service {

struct ModelFolder {
  std::filesystem::path path;
  std::string name;  // The folder's, or "org/name" in the Hub's cache.
};

// `dir` is a checkpoint's folder, or a models--org--name folder of the Hub's cache. That stands
// for its main revision, or for its only one.
absl::StatusOr<ModelFolder> FindModelFolder(const std::filesystem::path& dir);

// Whether `path`, with its links followed, is the canonical path `root` or lies below it. The end
// of `path` need not exist.
bool LiesInside(const std::filesystem::path& root, const std::filesystem::path& path);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FILES_FOLDER_H_
