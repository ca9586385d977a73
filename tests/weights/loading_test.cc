// Good checkpoints, in the forms that people have them. tests/python/models/test_families.py checks
// each family's arithmetic.

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "kernels/ops/tensor.h"
#include "nlohmann/json.hpp"
#include "service/base/host_memory.h"
#include "service/models/model.h"
#include "tests/support/status.h"
#include "tests/weights/folder_test.h"

namespace expertd::service {
namespace {

namespace fs = std::filesystem;
using test::RandomCheckpoint;
using test::StatusIs;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

std::vector<float> Floats(const ExpertdTensor& tensor) {
  const ExpertdTensor flat = ops::DenseView(tensor.data, tensor.dtype, {ops::ElementCount(tensor)});
  std::vector<float> values(flat.shape[0]);
  for (int64_t i = 0; i < flat.shape[0]; ++i) values[i] = ops::LoadFloat(flat, {i});
  return values;
}

RandomCheckpoint StoredAs(const std::string& dtype) {
  RandomCheckpoint checkpoint = test::Qwen3Moe();
  for (auto& [name, tensor] : checkpoint.tensors) tensor.dtype = dtype;
  return checkpoint;
}

class ReadTest : public FolderTest {
 protected:
  // That `dir` holds the values of Qwen3Moe(), and gives its experts and router these dtypes.
  static void ExpectQwen(const fs::path& dir, ExpertdDType asked = EXPERTD_ABSENT,
                         ExpertdDType experts = EXPERTD_BF16, ExpertdDType router = EXPERTD_BF16) {
    ASSERT_OK_AND_ASSIGN(const Checkpoint checkpoint, Checkpoint::Open(dir, asked));
    const StoredLayer& stored = checkpoint.layers().at(0);
    Converter converter;
    const ops::Layer layer = checkpoint.ReadLayer(stored, converter);
    const ExpertdTensor down = checkpoint.ReadExpert(stored.routed.at(7), converter).down.values;
    EXPECT_EQ(layer.top_k, 2);
    EXPECT_TRUE(layer.routing.renormalize);
    EXPECT_EQ(layer.router.dtype, router);
    EXPECT_EQ(down.dtype, experts);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(down.data) % 2, 0);
    EXPECT_EQ(Floats(layer.router), Values(test::Qwen3Moe().tensors.at(kRouter)));
    EXPECT_EQ(Floats(down), Values(test::Qwen3Moe().tensors.at(kLastDown)));
  }

  std::string Fingerprint(const RandomCheckpoint& checkpoint) const {
    return Open(checkpoint).value().Fingerprint().value();
  }
};

TEST_F(ReadTest, EveryStoredAndAskedDType) {
  Write(StoredAs("BF16"));
  ExpectQwen(dir_);
  ExpectQwen(dir_, EXPERTD_F16, EXPERTD_F16, EXPERTD_F32);
  Write(StoredAs("F16"));
  ExpectQwen(dir_, EXPERTD_ABSENT, EXPERTD_F16, EXPERTD_F16);
  ExpectQwen(dir_, EXPERTD_BF16, EXPERTD_BF16, EXPERTD_F32);
  Write(StoredAs("F32"));
  ExpectQwen(dir_, EXPERTD_ABSENT, EXPERTD_BF16, EXPERTD_F32);
  ExpectQwen(dir_, EXPERTD_F16, EXPERTD_F16, EXPERTD_F32);
}

TEST_F(ReadTest, ALayerSpreadOverShardsAmongStrayFiles) {
  RandomCheckpoint checkpoint = test::Qwen3Moe();
  checkpoint.shards = 4;
  Write(checkpoint);
  test::WriteFile(dir_ / "consolidated.safetensors", "never opened");
  ExpectQwen(dir_);
}

TEST_F(ReadTest, DataAtAnOddOffset) {
  Write(test::Qwen3Moe());
  EditHeader([](const std::string& header) { return header + " "; });
  ExpectQwen(dir_);
}

TEST_F(ReadTest, OtherTensorsAndPredictionLayersAreLeftAlone) {
  RandomCheckpoint checkpoint = test::Qwen3Moe({.layers = 2});
  checkpoint.config["num_hidden_layers"] = "1";
  checkpoint.tensors["model.layers.0.self_attn.q_proj.weight"] = {{3, 5}, "F8_E4M3"};
  Write(checkpoint);
  ExpectQwen(dir_);
}

TEST_F(ReadTest, ConfigAsPythonAndEditorsWriteIt) {
  RandomCheckpoint checkpoint = test::Qwen3Moe();
  checkpoint.config.insert({{"time_step_limit", "[-Infinity, NaN, Infinity]"},
                            {"swiglu_limit", "Infinity"},
                            {"note", R"("a \" NaN \\")"},
                            {"quantization_config", "null"},
                            {"mlp_only_layers", "null"}});
  checkpoint.config["num_experts_per_tok"] = "2.0";
  Write(checkpoint);
  test::WriteFile(config_,
                  "\xef\xbb\xbf" + absl::StrReplaceAll(test::ReadFile(config_), {{"\n", "\r\n"}}));
  ExpectQwen(dir_);
}

TEST_F(ReadTest, NestedTextConfig) {
  RandomCheckpoint checkpoint = test::Qwen3Moe();
  for (const auto& [name, tensor] : std::exchange(checkpoint.tensors, {})) {
    checkpoint.tensors["language_model." + name] = tensor;
  }
  Write(checkpoint);
  test::WriteFile(config_, R"({"model_type": "wrapper", "hidden_size": 7, "text_config": )" +
                               test::ReadFile(config_) + "}");
  ExpectQwen(dir_);
}

TEST_F(ReadTest, HubCache) {
  const fs::path repository = temp_.path() / "models--some-org--tiny-moe";
  const fs::path snapshot = repository / "snapshots/abc";
  test::WriteCheckpoint(repository / "blobs", test::Qwen3Moe());
  fs::create_directories(snapshot);
  for (const std::string file : {"config.json", "model.safetensors"}) {
    fs::create_symlink("../../blobs/" + file, snapshot / file);
  }
  for (const fs::path& dir : {repository, snapshot, snapshot / "", snapshot / "."}) {
    ExpectQwen(dir);
    EXPECT_EQ(Checkpoint::Open(dir).value().name(), "some-org/tiny-moe");
  }

  fs::create_directories(repository / "snapshots/old");
  EXPECT_THAT(Checkpoint::Open(repository).status().ToString(), HasSubstr("has 2 revisions"));
  fs::create_directories(repository / "refs");
  test::WriteFile(repository / "refs/main", "abc");
  ExpectQwen(repository);
}

TEST_F(ReadTest, DefaultsAndDenseLayers) {
  ASSERT_OK_AND_ASSIGN(const Checkpoint checkpoint, Open(test::DeepseekV3({.layers = 2})));
  EXPECT_THAT(checkpoint.layers(), ElementsAre(Key(1), Key(2)));
  const MoeSettings& settings = checkpoint.settings();
  EXPECT_EQ(settings.routing.scoring, EXPERTD_SIGMOID);
  EXPECT_EQ(settings.routing.scale, 2.5);
  EXPECT_TRUE(settings.routing.renormalize && settings.routing.group_top2);
  EXPECT_EQ(settings.shared_intermediate, 32);
}

TEST_F(ReadTest, NullSharedExpertsAreNone) {
  RandomCheckpoint checkpoint = test::DeepseekV3();
  checkpoint.config["n_shared_experts"] = "null";
  std::erase_if(checkpoint.tensors,
                [](const auto& entry) { return absl::StrContains(entry.first, "shared"); });
  ASSERT_OK_AND_ASSIGN(const Checkpoint opened, Open(checkpoint));
  EXPECT_EQ(opened.settings().shared_intermediate, 0);
}

TEST_F(ReadTest, GptOssMaySpellOutItsActivation) {
  Write({.config = {
             {"model_type", R"("gpt_oss")"}, {"swiglu_alpha", "1.702"}, {"swiglu_limit", "7"}}});
  ASSERT_OK_AND_ASSIGN(const MoeSettings settings, ReadSettings(config_));
  EXPECT_EQ(settings.activation.alpha, 1.702F);
  EXPECT_EQ(settings.activation.limit, 7);
}

TEST_F(ReadTest, FingerprintSeesEveryTensorButNotShards) {
  RandomCheckpoint checkpoint = test::Qwen2Moe({.experts = 2});
  std::set<std::string> seen = {Fingerprint(checkpoint)};
  checkpoint.shards = 3;
  EXPECT_THAT(seen, ElementsAre(Fingerprint(checkpoint)));
  for (auto& [name, tensor] : checkpoint.tensors) {
    tensor.seed += 1000;
    EXPECT_TRUE(seen.insert(Fingerprint(checkpoint)).second) << name;
  }
  checkpoint.config["norm_topk_prob"] = "true";
  EXPECT_TRUE(seen.insert(Fingerprint(checkpoint)).second);
}

TEST(ConverterTest, TransposesPastATileAndRoundsToEven) {
  std::vector<float> stored(70 * 130);
  std::vector<float> expected(stored.size());
  for (size_t i = 0; i < stored.size(); ++i) expected[i % 130 * 70 + i / 130] = stored[i] = i % 251;
  stored[0] = 257, expected[0] = 256;
  stored[1] = 259, expected[70] = 260;
  const ExpertdTensor transposed = {stored.data(), EXPERTD_F32, 2, {130, 70}, {1, 130}};
  Converter converter;
  EXPECT_EQ(Floats(converter.As(transposed, EXPERTD_BF16)), expected);
  EXPECT_OK(converter.status());

  stored[5] = -70000;
  converter.As(transposed, EXPERTD_F16);
  EXPECT_THAT(converter.status(),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("-70000")));
}

class LoadTest : public FolderTest {
 protected:
  const std::unique_ptr<Device> cpu_ = Device::Open(test::ModuleDir(), "cpu").value();
};

TEST_F(LoadTest, LoadsWhatWasDescribedAndReportsProgress) {
  const RandomCheckpoint checkpoint = test::Qwen2Moe({.layers = 2});
  Write(checkpoint);
  const auto description = nlohmann::json::parse(DescribeModel(dir_).value());
  std::vector<int64_t> layers_done;
  LoadProgress last = {};
  const auto progress = [&](const LoadProgress& now) {
    layers_done.push_back(now.layers_done);
    last = now;
  };
  ASSERT_OK_AND_ASSIGN(const Model model, LoadModel(dir_, *cpu_, {.progress = progress}));
  fs::remove_all(dir_);

  EXPECT_EQ(model.name, "tiny model");
  EXPECT_EQ(model.family, "qwen2_moe");
  EXPECT_EQ(description["fingerprint"], model.fingerprint);
  EXPECT_EQ(description["layers"].dump(), "[0,1]");
  EXPECT_EQ(description["bytes"], 2 * 2 * 64 * (8 + 8 * 3 * 32 + 3 * 96 + 1));
  EXPECT_THAT(layers_done, ElementsAre(0, 1, 2));
  EXPECT_EQ(last.bytes_done, model.bytes);
  const ops::Layer& layer = model.layers.at(0).view;
  EXPECT_OK(ops::Check(layer));
  EXPECT_EQ(layer.shared.spec.intermediate, 96);
  EXPECT_EQ(Floats(layer.router), Values(checkpoint.tensors.at(kRouter)));
}

TEST_F(LoadTest, NameIsOneThatProtobufCanCarry) {
  const fs::path latin1 = temp_.path() / "caf\xe9";
  test::WriteCheckpoint(latin1, test::Qwen3Moe());
  EXPECT_EQ(LoadModel(latin1, *cpu_).value().name, "caf\uFFFD");
  EXPECT_EQ(LoadModel({latin1, "café"}, *cpu_).value().name, "café");
}

TEST_F(LoadTest, WorkspaceCoversAKernelThatNeedsMoreForFewerTokens) {
  Write(test::Qwen3Moe());
  static const ExpertdModule real = cpu_->module();
  static const ExpertdKernel greedy = {
      .name = "greedy",
      .supports = [](const ExpertdDevice*, const void*, ExpertdError*) { return EXPERTD_OK; },
      .scratch_bytes = [](const ExpertdDevice*, const void* args) -> uint64_t {
        return static_cast<const ExpertdFusedMoeArgs*>(args)->segments[0]->x.shape[0] == 4 ? 1 << 30
                                                                                           : 0;
      }};
  ExpertdModule module = real;
  module.kernels = [](ExpertdOp op) {
    static const ExpertdKernel* const list[] = {&greedy, nullptr};
    return op == EXPERTD_OP_FUSED_MOE ? list : real.kernels(op);
  };
  ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Device> device, Device::Open(module, 0));
  ASSERT_OK_AND_ASSIGN(const Model model, LoadModel(dir_, *device));
  const ops::Layer& layer = model.layers.at(0).view;
  EXPECT_LT(WorkspaceBytes(layer, kResident, *device, 3).value(), 1 << 20);
  EXPECT_GT(WorkspaceBytes(layer, kResident, *device, 64).value(), 1 << 30);
}

TEST_F(LoadTest, StopsWhenAsked) {
  Write(test::Qwen3Moe());
  int asked = 0;
  EXPECT_THAT(LoadModel(dir_, *cpu_, {.cancelled = [&] { return ++asked == 3; }}).status(),
              StatusIs(absl::StatusCode::kCancelled, HasSubstr("stopped")));
  EXPECT_EQ(asked, 3);
}

int64_t ResidentBytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

TEST_F(LoadTest, TakesFarLessHostMemoryThanALayer) {
#ifdef EXPERTD_SANITIZED
  GTEST_SKIP() << "a sanitizer keeps freed and shadow memory resident";
#endif
  // As a GPU does, it reads each expert and keeps nothing of it on the host.
  static int64_t peak = 0;
  ExpertdModule gpu = cpu_->module();
  gpu.store_expert = [](ExpertdExperts*, int64_t, const ExpertdExpertSource* source,
                        ExpertdError*) {
    for (const ExpertdTensor& matrix :
         {source->gate.values, source->up.values, source->down.values}) {
      for (int64_t row = 0; row < matrix.shape[0]; ++row) ops::LoadFloat(matrix, {row, 0});
    }
    peak = std::max(peak, ResidentBytes());
    return EXPERTD_OK;
  };
  ASSERT_OK_AND_ASSIGN(const auto device, Device::Open(gpu, 0));
  Write(test::Qwen3Moe({.layers = 2, .hidden = 512, .intermediate = 256, .experts = 64}));
  for (const ExpertdDType dtype : {EXPERTD_BF16, EXPERTD_F16}) {  // As stored, and converted.
    const int64_t before = peak = ResidentBytes();
    ASSERT_OK_AND_ASSIGN(const Model model, LoadModel(dir_, *device, {.dtype = dtype}));
    EXPECT_GT(peak, before);
    EXPECT_LT(peak - before, model.layers.at(0).bytes() / 3) << dtype;
  }
}

TEST_F(LoadTest, RefusesAModelThatDoesNotFitBeforeLoadingAny) {
  ExpertdModule small = cpu_->module();
  small.describe_device = [](ExpertdDevice*, ExpertdDeviceInfo* info, ExpertdError*) {
    info->free_bytes = 50'000;
    return EXPERTD_OK;
  };
  small.create_experts = nullptr;
  ASSERT_OK_AND_ASSIGN(const auto device, Device::Open(small, 0));
  Write(test::Qwen3Moe({.layers = 2}));
  EXPECT_THAT(LoadModel(dir_, *device).status(),
              StatusIs(absl::StatusCode::kResourceExhausted,
                       HasSubstr("but cpu has 48.83 KiB free: 2 of 2 layers")));
}

TEST_F(LoadTest, ExpertsFromTensors) {
  const std::vector<uint16_t> zeros(3 * 64 * 16);
  const ops::StackedExperts tensors = {
      .w13 = ops::DenseView(zeros.data(), EXPERTD_F16, {3, 64, 16}),
      .w2 = ops::DenseView(zeros.data(), EXPERTD_F16, {3, 16, 32})};
  LoadExpertsOptions options = {.activation = ops::MakeActivation({}).value(), .first_expert = 5};
  ASSERT_OK_AND_ASSIGN(const ResidentExperts experts, LoadExperts(*cpu_, tensors, options));
  EXPECT_EQ(experts.global_experts, 8);
  EXPECT_EQ(experts.weights.spec().intermediate, 32);

  options.first_expert = INT64_MAX;
  EXPECT_EQ(LoadExperts(*cpu_, tensors, options).status().code(),
            absl::StatusCode::kInvalidArgument);
}

TEST_F(LoadTest, ExpertsOnTheHostNeedMemoryThatCanBeHad) {
  ExpertdModule module = cpu_->module();
  module.store_expert = [](ExpertdExperts*, int64_t, const ExpertdExpertSource*, ExpertdError*) {
    return EXPERTD_OK;
  };
  ASSERT_OK_AND_ASSIGN(const auto device, Device::Open(module, 0));
  // About half of what is available, though no page is ever touched.
  constexpr int64_t kWidth = 4096;
  constexpr int64_t kExpertBytes = 3 * kWidth * kWidth * 2;
  const int64_t count = std::clamp<int64_t>(AvailableHostBytes() / 2 / kExpertBytes, 1, 4096);
  const auto load = [&] {
    return LoadExperts(*device,
                       {.w13 = ops::DenseView(nullptr, EXPERTD_BF16, {count, 2 * kWidth, kWidth}),
                        .w2 = ops::DenseView(nullptr, EXPERTD_BF16, {count, kWidth, kWidth})},
                       {.activation = ops::MakeActivation({}).value()})
        .status();
  };
  EXPECT_OK(load());
  EXPECT_THAT(TakeHostMemory("another", AvailableHostBytes() - count * kExpertBytes / 2, load),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("the load needs")));
}

}  // namespace
}  // namespace expertd::service
