// Finds a model in the cache that huggingface_hub fills. Nothing here reaches the network.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FILES_HUB_CACHE_H_
#define EXPERTD_SERVICE_CHECKPOINT_FILES_HUB_CACHE_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace expertd::service {

// The path that a --model stands for: itself, unless it is a name ORG/NAME and no folder. Then it
// is that model's folder in the cache, which must be there.
absl::StatusOr<std::filesystem::path> LocateModel(const std::string& model);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FILES_HUB_CACHE_H_
