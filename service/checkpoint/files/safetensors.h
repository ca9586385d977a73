// The tensors of a safetensors file, mapped and not yet read.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FILES_SAFETENSORS_H_
#define EXPERTD_SERVICE_CHECKPOINT_FILES_SAFETENSORS_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "service/checkpoint/files/mapped_file.h"

namespace expertd::service {

struct StoredTensor {
  std::string dtype;  // As the file spells it: "BF16".
  std::vector<int64_t> shape;
  std::string_view bytes;  // Row-major, at any alignment.
  std::string
      fault;  // If not empty, why it cannot be read: its file is missing, or it has several.
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Adds the file to `files`, from which the tensors borrow. Its header is checked against it.
absl::StatusOr<StoredTensors> OpenSafetensors(const std::filesystem::path& path,
                                              MappedFiles& files);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FILES_SAFETENSORS_H_
