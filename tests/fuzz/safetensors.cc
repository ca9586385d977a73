#include "service/models/model.h"
#include "tests/fuzz/target.h"
#include "tests/support/checkpoint.h"
#include "tests/support/files.h"

namespace expertd::fuzz {

// It also saves the config.json that every input is loaded with.
std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  test::RandomCheckpoint checkpoint =
      test::Qwen3Moe({.hidden = 8, .intermediate = 8, .experts = 2});
  for (const char* dtype : {"BF16", "F16", "F32"}) {
    for (auto& [name, tensor] : checkpoint.tensors) tensor.dtype = dtype;
    const test::TempDir folder;
    test::WriteCheckpoint(folder.path(), checkpoint);
    Save("config.json", test::ReadFile(folder.path() / "config.json"));
    seeds.push_back(test::ReadFile(folder.path() / "model.safetensors"));
  }
  return seeds;
}

bool Feed(std::string_view input) {
  static const auto device =
      service::Device::Open(test::ModuleDir(), "cpu", {.threads = 1}).value();
  return service::LoadModel(Save("model.safetensors", input).parent_path(), *device).ok();
}

}  // namespace expertd::fuzz
