// Writes Hugging Face checkpoints with random MoE weights and nothing else.
//
//   TempDir dir;
//   WriteCheckpoint(dir.path(), Qwen3Moe({.layers = 2}));

#ifndef EXPERTD_TESTS_SUPPORT_CHECKPOINT_H_
#define EXPERTD_TESTS_SUPPORT_CHECKPOINT_H_

#include <filesystem>

#include "conformance/random_checkpoint.h"

namespace expertd::test {

// Creates `dir` if need be. Throws if it cannot be written.
void WriteCheckpoint(const std::filesystem::path& dir, const RandomCheckpoint& checkpoint);

}  // namespace expertd::test

#endif  // EXPERTD_TESTS_SUPPORT_CHECKPOINT_H_
