// The folder from which clients may have models loaded.

#ifndef EXPERTD_SERVICE_MODELS_MODEL_ROOT_H_
#define EXPERTD_SERVICE_MODELS_MODEL_ROOT_H_

#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "service/models/model.h"

namespace expertd::service {

class ModelRoot {
 public:
  static absl::StatusOr<ModelRoot> Open(const std::string& dir);

  // The folder ROOT/NAME, or else ROOT/models--ORG--NAME as the Hub's cache has it. `name` is a
  // client's. Links are followed only as long as they stay in the root, those to files too.
  absl::StatusOr<ModelSource> Find(const std::string& name) const;

  bool Contains(const std::filesystem::path& dir) const;

 private:
  explicit ModelRoot(std::filesystem::path path) : path_(std::move(path)) {}

  std::filesystem::path path_;  // Canonical.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_MODEL_ROOT_H_
