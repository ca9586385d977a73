// A checkpoint's files, mapped for reading.
//
// Another process may rewrite or truncate a file at any time. Reading its bytes never crashes, but
// what was read counts only once CheckUnchanged has passed afterwards.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FILES_MAPPED_FILE_H_
#define EXPERTD_SERVICE_CHECKPOINT_FILES_MAPPED_FILE_H_

#include <sys/stat.h>

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "service/checkpoint/files/fault_guard.h"

namespace expertd::service {

class MappedFile {
 public:
  // Refuses what is not a regular file, is empty, is being written, or is a Git LFS pointer.
  static absl::StatusOr<std::unique_ptr<MappedFile>> Open(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), data_.get_deleter().size}; }

  // Fails if the file has been written, replaced or removed since Open, or could not be read.
  absl::Status CheckUnchanged() const;

  // Takes `range`, if it lies in this file, out of the process's resident memory. It stays
  // readable.
  void Evict(std::string_view range) const;

  // Passes an MADV_ hint for the whole file.
  void Advise(int advice) const;

 private:
  struct Unmap {
    size_t size;
    void operator()(char* data) const;
  };

  MappedFile(std::filesystem::path path, const struct stat& opened, char* data);

  const std::filesystem::path path_;
  const struct stat opened_;
  const std::unique_ptr<char, Unmap> data_;
  FaultGuard guard_;
};

// All the files that one load reads.
class MappedFiles {
 public:
  // Add then refuses a file that lies, or whose link leads, outside `root`, a canonical path.
  void KeepInside(std::filesystem::path root) { root_ = std::move(root); }

  // The bytes last as long as this object, moved or not.
  absl::StatusOr<std::string_view> Add(const std::filesystem::path& path);

  // As MappedFile's, for each file.
  absl::Status CheckUnchanged() const;
  void Evict(std::string_view range) const;
  void Advise(int advice) const;

 private:
  std::filesystem::path root_;  // Empty for no limit.
  std::vector<std::unique_ptr<MappedFile>> files_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FILES_MAPPED_FILE_H_
