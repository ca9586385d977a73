// Bad checkpoints: each is refused with its cause.

#include <sys/stat.h>

#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "tests/weights/folder_test.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;
using test::RandomCheckpoint;
using testing::HasSubstr;

class RefusalTest : public FolderTest {
 protected:
  RefusalTest() { Write(test::Qwen3Moe()); }

  std::string Error() const { return Checkpoint::Open(dir_).status().ToString(); }
  std::string Error(const RandomCheckpoint& bad) const { return Open(bad).status().ToString(); }
};

TEST_F(RefusalTest, Settings) {
  struct Case {
    RandomCheckpoint (*family)(const test::MoeShape&);
    const char* key;
    const char* value;
    const char* error;
  };
  using test::DeepseekV3, test::Qwen3Moe;
  const Case cases[] = {
      {Qwen3Moe, "model_type", R"("llama\n")", R"(is "llama\n", but expertd does not know that)"},
      {Qwen3Moe, "model_type", R"("gemma4")", "describes a dense model"},
      {Qwen3Moe, "text_config", R"({"quantization_config": 4})", "must be an object"},
      {Qwen3Moe, "hidden_act", R"("mish")", R"(hidden_act is "mish")"},
      {Qwen3Moe, "hidden_size", R"("64")", R"(hidden_size is "64", but must be a whole number)"},
      {Qwen3Moe, "hidden_size", "64.5", "hidden_size is 64.5"},
      {Qwen3Moe, "hidden_size", "18446744073709551615", "from 1 to 65536"},
      {Qwen3Moe, "hidden_size", "128", "has shape [8,64], but config.json needs [8,128]"},
      {Qwen3Moe, "num_experts", "4097", "from 1 to 4096"},
      {Qwen3Moe, "num_local_experts", "4", "num_experts is 8, but num_local_experts gives 4"},
      {Qwen3Moe, "num_experts_per_tok", "9", "num_experts_per_tok is 9"},
      {Qwen3Moe, "num_hidden_layers", "2", "layers.1.mlp.gate.weight is missing"},
      {Qwen3Moe, "decoder_sparse_step", "0", "decoder_sparse_step is 0"},
      {Qwen3Moe, "mlp_only_layers", "[0]", "describes a dense model"},
      {Qwen3Moe, "mlp_only_layers", "0", "must be a list"},
      {Qwen3Moe, "norm_topk_prob", R"("false")", "must be true or false"},
      {Qwen3Moe, "routed_scaling_factor", "2", "routed_scaling_factor is 2, but only 1"},
      {Qwen3Moe, "scoring_func", R"("sigmoid")", "but only softmax"},
      {Qwen3Moe, "swiglu_limit", "10", "swiglu_limit is 10"},
      {Qwen3Moe, "swiglu_alpha", "1.702", "swiglu_alpha is 1.702, but only 1 is"},
      {Qwen3Moe, "block_configs", R"([{"num_experts_per_tok": 4}])", "block_configs is an array"},
      {Qwen3Moe, "mlp_bias", "true", "mlp_bias is true"},
      {DeepseekV3, "topk_method", R"("greedy")", "but only noaux_tc"},
      {DeepseekV3, "moe_layer_freq", "2", "moe_layer_freq is 2"},
      {DeepseekV3, "n_group", "3", "must divide the 8 experts"},
      {DeepseekV3, "topk_group", "5", "topk_group is 5"},
      {DeepseekV3, "routed_scaling_factor", "NaN", R"(routed_scaling_factor is "NaN")"},
      {DeepseekV3, "mlp_layer_types", R"(["dense"])", "must cover all 2 layers"},
      {DeepseekV3, "n_shared_experts", "0", "shared_experts.down_proj.weight has no place"},
  };
  for (const Case& bad : cases) {
    RandomCheckpoint checkpoint = bad.family({});
    checkpoint.config[bad.key] = bad.value;
    EXPECT_THAT(Error(checkpoint), HasSubstr(bad.error)) << bad.key << ": " << bad.value;
  }
}

TEST_F(RefusalTest, Tensors) {
  RandomCheckpoint checkpoint = test::Qwen3Moe({.layers = 2});
  checkpoint.config["mlp_only_layers"] = "[1]";
  EXPECT_THAT(Error(checkpoint), HasSubstr("config.json says layer 1 is dense"));

  checkpoint = test::Qwen3Moe();
  checkpoint.tensors[std::string(kLastDown) + "_scale_inv"] = {{1, 1}, "F32"};
  EXPECT_THAT(Error(checkpoint), HasSubstr("weight_scale_inv has no place"));
  checkpoint.tensors[kLastDown].shape = {32, 64};
  EXPECT_THAT(Error(checkpoint), HasSubstr("7.down_proj.weight has shape [32,64]"));
  checkpoint.tensors[kLastDown].dtype = "F8_E5M2";
  EXPECT_THAT(Error(checkpoint), HasSubstr("7.down_proj.weight has dtype F8_E5M2"));
  checkpoint.tensors.erase(kLastDown);
  EXPECT_THAT(Error(checkpoint), HasSubstr("7.down_proj.weight is missing"));
}

TEST_F(RefusalTest, Headers) {
  struct Case {
    const char* from;
    const char* to;
    const char* error;
  };
  const Case cases[] = {
      {"[0,4096]", "[0,4094]", "has 4094 bytes, which is not the size"},
      {"[0,4096]", "[4096,8192]", "begins at byte 4096"},
      {"[0,4096]", "[4096,0]", "lacks a valid"},
      {"[0,4096]", "[-1,4095]", "lacks a valid"},
      {"[0,4096]", "[0]", "lacks a valid"},
      {"[0,4096]", "[0,9223372036854775807]", "is truncated"},
      {"[8,64]", "[1152921504606846984,64]", "which is not the size"},
      {"[8,64]", "[8,64,1,1,1]", "has shape [8,64,1,1,1]"},
      {R"("BF16")", "16", "lacks a valid"},
      {"{", "(", "is not valid JSON"},
  };
  for (const Case& bad : cases) {
    Write(test::Qwen3Moe());
    EditHeader(
        [&](const std::string& text) { return absl::StrReplaceAll(text, {{bad.from, bad.to}}); });
    EXPECT_THAT(Error(), HasSubstr(bad.error)) << bad.to;
  }
}

TEST_F(RefusalTest, FilesOfTheWrongLength) {
  const uintmax_t size = fs::file_size(weights_);
  fs::resize_file(weights_, size + 3);
  EXPECT_THAT(Error(), HasSubstr("has 3 bytes after its last tensor"));
  for (const uintmax_t length : {size - 1, size / 2, uintmax_t{100}, uintmax_t{7}}) {
    fs::resize_file(weights_, length);
    EXPECT_THAT(Error(), HasSubstr("model.safetensors is truncated")) << length;
  }
  fs::resize_file(weights_, 0);
  EXPECT_THAT(Error(), HasSubstr("model.safetensors is empty"));
}

TEST_F(RefusalTest, FilesThatAreSomethingElse) {
  test::WriteFile(weights_, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
  EXPECT_THAT(Error(), HasSubstr("model.safetensors is a Git LFS pointer"));
  test::WriteFile(weights_, "<!doctype html><title>Not found</title>");
  EXPECT_THAT(Error(), HasSubstr("is not a safetensors file"));
  fs::rename(weights_, dir_ / "pytorch_model.bin");
  EXPECT_THAT(Error(), HasSubstr("has neither model.safetensors nor"));
  fs::create_symlink("../blobs/gone", weights_);
  EXPECT_THAT(Error(), HasSubstr("model.safetensors: No such file"));
  fs::remove(weights_);
  ASSERT_EQ(mkfifo(weights_.c_str(), 0600), 0);
  EXPECT_THAT(Error(), HasSubstr("is not a regular file"));

  test::WriteFile(config_, "{\"model_type\": \"mixtral\",\n}");
  EXPECT_THAT(Error(), HasSubstr("config.json is not valid JSON: parse error at line 2"));
  test::WriteFile(config_, std::string(100'000, '[') + std::string(100'000, ']'));
  EXPECT_THAT(Error(), HasSubstr("config.json is not a JSON object"));
  test::WriteFile(config_, "{}");
  EXPECT_THAT(Error(), HasSubstr("model_type is missing"));
  fs::remove(config_);
  EXPECT_THAT(Error(), HasSubstr("config.json: No such file"));
  fs::remove_all(dir_);
  EXPECT_THAT(Error(), HasSubstr("is not a folder"));
}

TEST_F(RefusalTest, Shards) {
  RandomCheckpoint checkpoint = test::Qwen3Moe();
  checkpoint.shards = 2;
  Write(checkpoint);
  const fs::path second = dir_ / "model-00002-of-00002.safetensors";
  fs::remove(second);
  EXPECT_THAT(Error(), HasSubstr(R"(is in "model-00002-of-00002.safetensors", which is missing)"));
  fs::copy_file(dir_ / "model-00001-of-00002.safetensors", second);
  EXPECT_THAT(Error(), HasSubstr(".weight is"));
  test::WriteFile(dir_ / "model.safetensors.index.json", R"({"weight_map": {"a": 1}})");
  EXPECT_THAT(Error(), HasSubstr(R"(puts "a" in 1, not a file)"));
  test::WriteFile(dir_ / "model.safetensors.index.json", "{}");
  EXPECT_THAT(Error(), HasSubstr("has no weight_map"));
}

}  // namespace
}  // namespace expertd::service
