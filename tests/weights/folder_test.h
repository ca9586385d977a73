// A fixture with a folder to write checkpoints in.

#ifndef EXPERTD_TESTS_WEIGHTS_FOLDER_TEST_H_
#define EXPERTD_TESTS_WEIGHTS_FOLDER_TEST_H_

#include <filesystem>
#include <string>

#include "gtest/gtest.h"
#include "service/checkpoint/checkpoint.h"
#include "tests/support/checkpoint.h"
#include "tests/support/files.h"

namespace expertd::service {

inline constexpr char kRouter[] = "model.layers.0.mlp.gate.weight";
inline constexpr char kLastDown[] = "model.layers.0.mlp.experts.7.down_proj.weight";

class FolderTest : public testing::Test {
 protected:
  // Leaves `checkpoint` in dir_, and nothing else.
  void Write(const test::RandomCheckpoint& checkpoint) const {
    std::filesystem::remove_all(dir_);
    test::WriteCheckpoint(dir_, checkpoint);
  }

  absl::StatusOr<Checkpoint> Open(const test::RandomCheckpoint& checkpoint,
                                  ExpertdDType dtype = EXPERTD_ABSENT) const {
    Write(checkpoint);
    return Checkpoint::Open(dir_, dtype);
  }

  // Rewrites the header of model.safetensors, and its length to match.
  template <typename Edit>
  void EditHeader(Edit edit) const {
    const std::string file = test::ReadFile(weights_);
    uint64_t length = 0;
    file.copy(reinterpret_cast<char*>(&length), 8);
    const std::string header = edit(file.substr(8, length));
    const uint64_t new_length = header.size();
    test::WriteFile(weights_, std::string(reinterpret_cast<const char*>(&new_length), 8) + header +
                                  file.substr(8 + length));
  }

  const test::TempDir temp_;
  const std::filesystem::path dir_ = temp_.path() / "tiny model";
  const std::filesystem::path config_ = dir_ / "config.json";
  const std::filesystem::path weights_ = dir_ / "model.safetensors";
};

}  // namespace expertd::service

#endif  // EXPERTD_TESTS_WEIGHTS_FOLDER_TEST_H_
