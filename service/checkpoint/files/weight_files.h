// Picks the files of a folder that hold its weights, as transformers' from_pretrained does.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FILES_WEIGHT_FILES_H_
#define EXPERTD_SERVICE_CHECKPOINT_FILES_WEIGHT_FILES_H_

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "service/checkpoint/files/mapped_file.h"
#include "service/checkpoint/files/safetensors.h"

namespace expertd::service {

// Opens the file or the index that `transformers_weights` names in `config`, the text of the
// folder's config.json; or else model.safetensors; or else model.safetensors.index.json. All that
// it opens is added to `files`, from which the tensors borrow.
absl::StatusOr<StoredTensors> OpenWeights(const std::filesystem::path& folder,
                                          std::string_view config, MappedFiles& files);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FILES_WEIGHT_FILES_H_
