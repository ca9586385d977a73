#include "service/checkpoint/settings.h"
#include "tests/fuzz/target.h"
#include "tests/support/checkpoint.h"
#include "tests/support/files.h"

namespace expertd::fuzz {

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (test::RandomCheckpoint checkpoint :
       {test::Qwen3Moe(), test::Qwen2Moe(), test::DeepseekV3()}) {
    for (
        const char* quantisation :
        {"null",
         R"({"quant_method": "gptq", "bits": 4, "dynamic": {"+:a": {"bits": 8, "sym": false}}})",
         R"({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4"}}})",
         R"({"quant_method": "fp8", "weight_block_size": [128, 128]})",
         R"({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": {
              "targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "symmetric": true,
              "strategy": "group", "group_size": 32}}}})"}) {
      const test::TempDir folder;
      checkpoint.config["quantization_config"] = quantisation;
      test::WriteCheckpoint(folder.path(), checkpoint);
      seeds.push_back(test::ReadFile(folder.path() / "config.json"));
    }
  }
  return seeds;
}

bool Feed(std::string_view input) { return service::ReadSettings(Save("config.json", input)).ok(); }

}  // namespace expertd::fuzz
