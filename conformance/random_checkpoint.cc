#include "conformance/random_checkpoint.h"

#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/abi/base/half.h"

namespace expertd::test {
namespace {

// Each random byte picks one of 256 levels, which makes a gigabyte in about a second.
template <typename Convert>
auto Generate(const RandomTensor& tensor, Convert convert) {
  using Element = decltype(convert(0.0f));
  const float limit = std::sqrt(3.0f / tensor.shape.back());
  std::array<Element, 256> levels;
  for (int i = 0; i < 256; ++i) {
    levels[i] = convert(Bf16ToFloat(FloatToBf16((i - 127.5f) / 128 * limit)));
  }
  std::mt19937_64 random(tensor.seed);
  std::vector<Element> values(Elements(tensor));
  uint64_t bits = 0;
  for (size_t i = 0; i < values.size(); ++i, bits >>= 8) {
    if (i % 8 == 0) bits = random();
    values[i] = levels[bits & 0xff];
  }
  return values;
}

void Add(RandomCheckpoint& checkpoint, const std::string& name, RandomTensor tensor) {
  tensor.seed = checkpoint.tensors.size();
  checkpoint.tensors[name] = std::move(tensor);
}

void AddMlp(RandomCheckpoint& checkpoint, const std::string& prefix, int64_t hidden,
            int64_t intermediate) {
  Add(checkpoint, prefix + ".gate_proj.weight", {{intermediate, hidden}});
  Add(checkpoint, prefix + ".up_proj.weight", {{intermediate, hidden}});
  Add(checkpoint, prefix + ".down_proj.weight", {{hidden, intermediate}});
}

std::string Block(int64_t layer) { return absl::StrCat("model.layers.", layer, ".mlp."); }

// What all three families have, in the layers from `first` on.
RandomCheckpoint RoutedExperts(const MoeShape& shape, int64_t first,
                               std::map<std::string, std::string> config) {
  RandomCheckpoint checkpoint = {.config = std::move(config)};
  checkpoint.config.insert({{"num_hidden_layers", absl::StrCat(first + shape.layers)},
                            {"hidden_size", absl::StrCat(shape.hidden)},
                            {"moe_intermediate_size", absl::StrCat(shape.intermediate)},
                            {"num_experts_per_tok", absl::StrCat(shape.top_k)}});
  for (int64_t layer = first; layer < first + shape.layers; ++layer) {
    Add(checkpoint, Block(layer) + "gate.weight", {{shape.experts, shape.hidden}});
    for (int64_t e = 0; e < shape.experts; ++e) {
      AddMlp(checkpoint, absl::StrCat(Block(layer), "experts.", e), shape.hidden,
             shape.intermediate);
    }
  }
  return checkpoint;
}

}  // namespace

RandomCheckpoint Qwen3Moe(const MoeShape& shape) {
  return RoutedExperts(shape, 0,
                       {{"model_type", R"("qwen3_moe")"},
                        {"num_experts", absl::StrCat(shape.experts)},
                        {"norm_topk_prob", "true"}});
}

RandomCheckpoint Qwen2Moe(const MoeShape& shape) {
  RandomCheckpoint checkpoint =
      RoutedExperts(shape, 0,
                    {{"model_type", R"("qwen2_moe")"},
                     {"num_experts", absl::StrCat(shape.experts)},
                     {"shared_expert_intermediate_size", absl::StrCat(shape.shared_intermediate)}});
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    AddMlp(checkpoint, Block(layer) + "shared_expert", shape.hidden, shape.shared_intermediate);
    Add(checkpoint, Block(layer) + "shared_expert_gate.weight", {{1, shape.hidden}});
  }
  return checkpoint;
}

RandomCheckpoint DeepseekV3(const MoeShape& shape) {
  RandomCheckpoint checkpoint = RoutedExperts(shape, 1,
                                              {{"model_type", R"("deepseek_v3")"},
                                               {"n_routed_experts", absl::StrCat(shape.experts)},
                                               {"first_k_dense_replace", "1"},
                                               {"n_group", "4"},
                                               {"topk_group", "2"}});
  for (int64_t layer = 1; layer <= shape.layers; ++layer) {
    AddMlp(checkpoint, Block(layer) + "shared_experts", shape.hidden, shape.intermediate);
    Add(checkpoint, Block(layer) + "gate.e_score_correction_bias", {{shape.experts}, "F32"});
  }
  return checkpoint;
}

int64_t Elements(const RandomTensor& tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies<>());
}

std::vector<float> Values(const RandomTensor& tensor) {
  return Generate(tensor, [](float value) { return value; });
}

std::vector<uint16_t> HalfValues(const RandomTensor& tensor) {
  return Generate(tensor, tensor.dtype == "F16" ? FloatToF16 : FloatToBf16);
}

}  // namespace expertd::test
