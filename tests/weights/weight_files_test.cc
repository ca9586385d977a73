// Which of a folder's files are read. tests/python/integrations/test_transformers_files.py holds
// the choice against transformers' own.

#include "nlohmann/json.hpp"
#include "service/models/model.h"
#include "tests/support/status.h"
#include "tests/weights/folder_test.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using test::RandomCheckpoint;
using testing::HasSubstr;

constexpr char kIndex[] = "model.safetensors.index.json";

class WeightFilesTest : public FolderTest {
 protected:
  // The fingerprint, or the error.
  static std::string Outcome(const fs::path& dir) {
    const absl::StatusOr<std::string> description = DescribeModel(dir);
    if (!description.ok()) return description.status().ToString();
    return json::parse(*description)["fingerprint"];
  }

  static void Edit(const fs::path& file, const json& patch) {
    json object = json::parse(test::ReadFile(file));
    object.merge_patch(patch);
    test::WriteFile(file, object.dump());
  }

  // Writes a fine-tune of Qwen3Moe() in other_, and returns its fingerprint.
  std::string WriteTuned(int shards) const {
    RandomCheckpoint tuned = test::Qwen3Moe();
    tuned.tensors[kLastDown].seed += 1000;
    tuned.shards = shards;
    test::WriteCheckpoint(other_, tuned);
    return Outcome(other_);
  }

  // Leaves Qwen3Moe() in the shard "m.safetensors", with an index.
  void WriteOneShard() const {
    Write(test::Qwen3Moe());
    fs::rename(weights_, dir_ / "m.safetensors");
    json index;
    for (const auto& [name, tensor] : test::Qwen3Moe().tensors) {
      index["weight_map"][name] = "m.safetensors";
    }
    test::WriteFile(dir_ / kIndex, index.dump());
  }

  // Adds a shard that has the fine-tune's kLastDown, though the index lists only its other tensor.
  void AddShard(const std::string& name) const {
    RandomCheckpoint patch = {.tensors = {{kLastDown, test::Qwen3Moe().tensors[kLastDown]},
                                          {"lm_head.weight", {{2, 2}}}}};
    patch.tensors[kLastDown].seed += 1000;
    test::WriteCheckpoint(temp_.path() / "patch", patch);
    fs::rename(temp_.path() / "patch/model.safetensors", dir_ / name);
    Edit(dir_ / kIndex, {{"weight_map", {{"lm_head.weight", name}}}});
  }

  const fs::path other_ = temp_.path() / "other";
};

TEST_F(WeightFilesTest, TheConfigNamesAFile) {
  const std::string tuned = WriteTuned(1);
  Write(test::Qwen3Moe());
  fs::rename(other_, dir_ / "tuned");
  EXPECT_NE(Outcome(dir_), tuned);
  Edit(config_, {{"transformers_weights", "tuned/model.safetensors"}});
  EXPECT_EQ(Outcome(dir_), tuned);
  fs::remove_all(dir_ / "tuned");
  EXPECT_THAT(Outcome(dir_), HasSubstr("tuned/model.safetensors: No such file"));
}

TEST_F(WeightFilesTest, TheConfigNamesAnIndexWhoseShardsAreInTheFolder) {
  const std::string tuned = WriteTuned(2);
  test::WriteCheckpoint(other_, test::Qwen3Moe());
  fs::create_directory(other_ / "indexes");
  fs::rename(other_ / kIndex, other_ / "indexes/tuned.safetensors.index.json");
  Edit(other_ / "config.json", {{"transformers_weights", "indexes/tuned.safetensors.index.json"}});
  EXPECT_EQ(Outcome(other_), tuned);
}

TEST_F(WeightFilesTest, NamesThatAreRefused) {
  WriteTuned(1);
  const json names[] = {"../other/model.safetensors", (other_ / "model.safetensors").string(),
                        std::string("m.safetensors\0.safetensors", 26), "", 7};
  for (const json& name : names) {
    WriteOneShard();
    Edit(dir_ / kIndex, {{"weight_map", {{kLastDown, name}}}});
    EXPECT_THAT(Outcome(dir_), HasSubstr("not a file in the folder")) << name;
    Edit(config_, {{"transformers_weights", name}});
    EXPECT_THAT(Outcome(dir_), HasSubstr("but must name a file in the folder")) << name;
  }
  Edit(config_, {{"transformers_weights", "adapter_model.bin"}});
  EXPECT_THAT(Outcome(dir_), HasSubstr(R"(is "adapter_model.bin", but must end in .safetensors)"));
}

TEST_F(WeightFilesTest, AConfigThatStandsForOthersIsRefused) {
  Write(test::Qwen3Moe());
  Edit(config_, {{"configuration_files", {"config.5.0.0.json"}}});
  EXPECT_THAT(Outcome(dir_), HasSubstr("config.json has configuration_files"));
}

TEST_F(WeightFilesTest, ATensorThatTheIndexOmitsIsRead) {
  WriteOneShard();
  const std::string whole = Outcome(dir_);
  Edit(dir_ / kIndex, {{"weight_map", {{kLastDown, nullptr}}}});
  EXPECT_EQ(Outcome(dir_), whole);
}

TEST_F(WeightFilesTest, AnIndexMayBeWrongAboutWhatIsNotNeeded) {
  WriteOneShard();
  const std::string whole = Outcome(dir_);
  Edit(dir_ / kIndex,
       {{"weight_map",
         {{"mtp.fc.weight", "m.safetensors"}, {"mtp.norm.weight", "absent.safetensors"}}}});
  EXPECT_EQ(Outcome(dir_), whole);
  // The absent file may have held a newer copy, or a part of the layer.
  for (const char* name : {"model.layers.0.mlp.experts.7.down_proj.bias", kLastDown}) {
    Edit(dir_ / kIndex, {{"weight_map", {{name, "absent.safetensors"}}}});
    EXPECT_THAT(Outcome(dir_), HasSubstr(name + std::string(R"( is in "absent.safetensors")")));
  }
}

TEST_F(WeightFilesTest, ATensorIsFoundInAnotherShardThanTheIndexNames) {
  WriteOneShard();
  const std::string whole = Outcome(dir_);
  AddShard("a.safetensors");
  Edit(dir_ / kIndex, {{"weight_map", {{kRouter, "a.safetensors"}}}});
  EXPECT_EQ(Outcome(dir_), whole);
}

TEST_F(WeightFilesTest, ATensorInTwoShardsMustBeIndexedInTheLast) {
  const std::string tuned = WriteTuned(1);
  WriteOneShard();
  const std::string base = Outcome(dir_);
  AddShard("a.safetensors");
  EXPECT_EQ(Outcome(dir_), base);
  Edit(dir_ / kIndex, {{"weight_map", {{kLastDown, "a.safetensors"}}}});
  EXPECT_THAT(Outcome(dir_), HasSubstr(R"(would load the one in "m.safetensors")"));

  WriteOneShard();
  AddShard("z.safetensors");
  EXPECT_THAT(Outcome(dir_), HasSubstr("7.down_proj.weight is in several shards"));
  Edit(dir_ / kIndex, {{"weight_map", {{kLastDown, "z.safetensors"}}}});
  EXPECT_EQ(Outcome(dir_), tuned);
}

}  // namespace
}  // namespace expertd::service
