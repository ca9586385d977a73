// Hugging Face checkpoints with random MoE weights and nothing else, as plain data.

#ifndef EXPERTD_CONFORMANCE_RANDOM_CHECKPOINT_H_
#define EXPERTD_CONFORMANCE_RANDOM_CHECKPOINT_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace expertd::test {

struct MoeShape {
  int64_t layers = 1;
  int64_t hidden = 64;
  int64_t intermediate = 32;
  int64_t experts = 8;
  int64_t top_k = 2;
  int64_t shared_intermediate = 96;  // For families that have shared experts.
};

inline constexpr MoeShape kQwen3Shape30B = {
    .hidden = 2048, .intermediate = 768, .experts = 128, .top_k = 8};

// Values are uniform with variance 1 / (last dimension), so that every layer's output is about
// as large as its input. They are exact in all three float dtypes.
struct RandomTensor {
  std::vector<int64_t> shape;
  std::string dtype = "BF16";  // "BF16", "F16", "F32", "I32", or else one byte an element
  uint64_t seed = 0;
  std::string pattern;  // If not empty, these bytes over and over take the random ones' place.
};

// Plain data, for a test to spoil before it is written.
struct RandomCheckpoint {
  std::map<std::string, std::string> config;  // Key -> JSON text.
  std::map<std::string, RandomTensor> tensors;
  int shards = 1;  // Tensors are dealt out in turn, so a layer spreads over all of them.
};

// Softmax routing, renormalised.
RandomCheckpoint Qwen3Moe(const MoeShape& shape = {});

// Qwen1.5-MoE: not renormalised, with a gated shared expert.
RandomCheckpoint Qwen2Moe(const MoeShape& shape = {});

// Sigmoid routing in 2 of 4 groups with a bias, a scale of 2.5, and a shared expert as wide as a
// routed one. Layer 0 is dense, and `shape.layers` MoE layers follow.
RandomCheckpoint DeepseekV3(const MoeShape& shape = {});

int64_t Elements(const RandomTensor& tensor);

// The tensor's elements, row-major: as floats, and as the bits of "F16" or else of bfloat16.
std::vector<float> Values(const RandomTensor& tensor);
std::vector<uint16_t> HalfValues(const RandomTensor& tensor);

}  // namespace expertd::test

#endif  // EXPERTD_CONFORMANCE_RANDOM_CHECKPOINT_H_
