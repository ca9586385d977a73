// Quantised checkpoints: their sizes, their fingerprints, and those that are refused. Their values
// are checked in tests/python/models/test_quantised_checkpoints.py.

#include <cmath>

#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "kernels/abi/base/fp8.h"
#include "nlohmann/json.hpp"
#include "service/models/model.h"
#include "tests/weights/folder_test.h"

namespace expertd::service {
namespace {

using test::RandomCheckpoint;
using testing::AllOf;
using testing::HasSubstr;

constexpr char kFp8[] = R"({"quant_method": "fp8", "weight_block_size": [128, 128]})";
constexpr char kInt4[] = R"({"quant_method": "compressed-tensors", "format": "pack-quantized",
  "config_groups": {"g": {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}}})";
constexpr char kFp8Channels[] = R"({"quant_method": "compressed-tensors", "config_groups":
  {"g": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}})";

constexpr char kNvfp4[] = R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})";
constexpr char kGptq[] = R"({"quant_method": "gptq", "bits": 4, "group_size": 32})";

std::string Down(const char* suffix) { return std::string(kLastDown) + suffix; }

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Has `replace` put other tensors in the place of each routed matrix. The shared expert stays bf16.
template <typename Replace>
RandomCheckpoint Quantised(const char* config, Replace replace) {
  const RandomCheckpoint plain = test::Qwen2Moe({.hidden = 160, .intermediate = 64});
  RandomCheckpoint checkpoint = plain;
  checkpoint.config["quantization_config"] = config;
  for (const auto& [name, tensor] : plain.tensors) {
    if (name.find(".experts.") == std::string::npos) continue;
    checkpoint.tensors.erase(name);
    replace(checkpoint.tensors, name, tensor.shape[0], tensor.shape[1]);
  }
  return checkpoint;
}

RandomCheckpoint Fp8() {
  return Quantised(kFp8, [](auto& tensors, const std::string& name, int64_t rows, int64_t columns) {
    tensors[name] = {{rows, columns}, "F8_E4M3", 0, "\x7e\xfe\x01"};
    tensors[name + "_scale_inv"] = {{CeilDiv(rows, 128), CeilDiv(columns, 128)}, "F32"};
  });
}

RandomCheckpoint Int4() {
  return Quantised(kInt4, [](auto& tensors, const std::string& name, int64_t rows,
                             int64_t columns) {
    tensors[name + "_packed"] = {{rows, columns / 8}, "I32"};
    tensors[name + "_scale"] = {{rows, columns / 32}};
    tensors[name + "_shape"] = {{2}, "I32", 0, BytesOf<int32_t>({int32_t(rows), int32_t(columns)})};
  });
}

RandomCheckpoint Nvfp4() {
  return Quantised(kNvfp4,
                   [](auto& tensors, const std::string& name, int64_t rows, int64_t columns) {
                     tensors[name] = {{rows, columns / 2}, "U8", 0, "\x7a"};
                     tensors[name + "_scale"] = {{rows, columns / 16}, "F8_E4M3", 0, "\x38"};
                     tensors[name + "_scale_2"] = {{1}, "F32"};
                   });
}

RandomCheckpoint Gptq() {
  return Quantised(kGptq,
                   [](auto& tensors, const std::string& name, int64_t rows, int64_t columns) {
                     const std::string module = name.substr(0, name.rfind('.'));
                     tensors[module + ".qweight"] = {{columns / 8, rows}, "I32"};
                     tensors[module + ".scales"] = {{columns / 32, rows}, "F16"};
                     tensors[module + ".qzeros"] = {{columns / 32, rows / 8}, "I32"};
                   });
}
const std::string kLastModule = "model.layers.0.mlp.experts.7.down_proj";

RandomCheckpoint Mxfp4() {
  const std::string block = "model.layers.0.mlp.";
  return {.config = {{"model_type", R"("gpt_oss")"},
                     {"num_hidden_layers", "1"},
                     {"hidden_size", "64"},
                     {"intermediate_size", "32"},
                     {"num_local_experts", "4"},
                     {"quantization_config", R"({"quant_method": "mxfp4"})"}},
          .tensors = {{block + "router.weight", {{4, 64}}},
                      {block + "router.bias", {{4}}},
                      {block + "experts.gate_up_proj_blocks", {{4, 64, 2, 16}, "U8"}},
                      {block + "experts.gate_up_proj_scales", {{4, 64, 2}, "U8", 0, "\x7f"}},
                      {block + "experts.gate_up_proj_bias", {{4, 64}}},
                      {block + "experts.down_proj_blocks", {{4, 64, 1, 16}, "U8"}},
                      {block + "experts.down_proj_scales", {{4, 64, 1}, "U8", 0, "\x7f"}},
                      {block + "experts.down_proj_bias", {{4, 64}}}}};
}
constexpr char kMxfp4Scales[] = "model.layers.0.mlp.experts.down_proj_scales";

class QuantisedTest : public FolderTest {
 protected:
  // Of opening the checkpoint, and then of reading its last routed expert.
  std::string Error(const RandomCheckpoint& bad, ExpertdDType dtype = EXPERTD_ABSENT) const {
    const absl::StatusOr<Checkpoint> checkpoint = Open(bad, dtype);
    if (!checkpoint.ok()) return checkpoint.status().ToString();
    Converter converter;
    checkpoint->ReadExpert(checkpoint->layers().at(0).routed.back(), converter);
    return converter.status().ToString();
  }

  nlohmann::json Describe(const RandomCheckpoint& checkpoint) const {
    Write(checkpoint);
    return nlohmann::json::parse(DescribeModel(dir_).value());
  }
};

TEST_F(QuantisedTest, DescribesFormatsAndTheirBytes) {
  constexpr int kPlain = 2 * 160 * (8 + 3 * 96 + 1);  // The router, the shared expert and its gate.
  const auto fp8 = Describe(Fp8());
  EXPECT_EQ(fp8["formats"].dump(), R"(["fp8 128x128"])");
  EXPECT_EQ(fp8["shared_formats"].dump(), R"(["unquantised"])");
  EXPECT_EQ(fp8["bytes"], kPlain + 8 * 3 * (160 * 64 + 2 * 4));
  const auto int4 = Describe(Int4());
  EXPECT_EQ(int4["formats"].dump(), R"(["int4 1x32"])");
  EXPECT_EQ(int4["bytes"], kPlain + 8 * 3 * (160 * 64 / 2 + 160 * 64 / 32 * 2));
  const auto mxfp4 = Describe(Mxfp4());
  EXPECT_EQ(mxfp4["formats"].dump(), R"(["mxfp4"])");
  EXPECT_EQ(mxfp4["shared_formats"].dump(), "[]");
  EXPECT_EQ(mxfp4["bytes"], 4 * (64 * 2 + 4 + 3 * 64 * 17 + 128 * 4));
}

TEST_F(QuantisedTest, FingerprintSamplesScalesButNotThoseOfActivations) {
  const std::pair<RandomCheckpoint, std::string> cases[] = {{Fp8(), Down("_scale_inv")},
                                                            {Int4(), Down("_scale")},
                                                            {Nvfp4(), Down("_scale_2")},
                                                            {Gptq(), kLastModule + ".scales"},
                                                            {Mxfp4(), kMxfp4Scales}};
  for (auto [checkpoint, scales] : cases) {
    const auto before = Describe(checkpoint)["fingerprint"];
    checkpoint.tensors.at(scales).pattern = "0";
    EXPECT_NE(Describe(checkpoint)["fingerprint"], before) << scales;
  }
  RandomCheckpoint with_input_scale = Fp8();
  with_input_scale.tensors["model.layers.0.mlp.experts.7.down_proj.input_scale"] = {{1}, "F32"};
  EXPECT_EQ(Describe(with_input_scale)["fingerprint"], Describe(Fp8())["fingerprint"]);
}

TEST_F(QuantisedTest, Int4ScalesSetTheDType) {
  RandomCheckpoint checkpoint = Int4();
  EXPECT_EQ(Describe(checkpoint)["dtype"], "bf16");
  for (auto& [name, tensor] : checkpoint.tensors) {
    if (name.ends_with("_scale")) tensor.dtype = "F16";
  }
  EXPECT_EQ(Describe(checkpoint)["dtype"], "f16");
}

TEST_F(QuantisedTest, RefusesSettings) {
  struct Case {
    const char* config;
    const char* from;
    const char* to;
    const char* error;
  };
  const Case cases[] = {
      {kFp8, "fp8", "quark", R"(quantization_config.quant_method is "quark", but the supported)"},
      {kFp8, "fp8", "modelopt", "quant_algo is missing, but ModelOpt's supported formats"},
      {kFp8, "fp8", "mxfp4", "is FP8, but no quantization_config"},
      {kFp8, kFp8, "null", "is FP8, but no quantization_config"},
      {kFp8, kFp8, "4", "quantization_config is 4, but must be an object"},
      {kFp8, "128, 128", "128, 0", "weight_block_size is [128,0], but must be a block's"},
      {kFp8, "}", R"(, "fmt": "e5m2"})", R"(fmt is "e5m2")"},
      {kFp8, "}", R"(, "scale_fmt": "e4m3"})", R"(scale_fmt is "e4m3")"},
      {kInt4, "pack-q", "mxfp6-pack-q", R"(format is "mxfp6-pack-quantized")"},
      {kInt4, R"("weights")", R"("format": "marlin-24", "weights")", R"(g.format is "marlin-24")"},
      {kInt4, ": 4", ": 3", "config_groups.g.weights.num_bits is 3, but only INT4 and INT8"},
      {kInt4, R"("format")", R"("transform_config": {"config_groups": {}}, "format")",
       "transforms"},
      {kInt4, R"("format")", R"("sparsity_config": {"format": "sparse-24"}, "format")",
       "sparse-24"},
      {kGptq, ": 4", ": 2", "bits is 2, but only INT4 and INT8"},
      {kGptq, "}", R"(, "checkpoint_format": "marlin"})", R"(checkpoint_format is "marlin")"},
      {kGptq, R"("gptq")", R"("awq", "version": "gemv")", "only AWQ's gemm layout"},
      {kGptq, R"("gptq")", R"("auto-round", "sym": false)", "packing_format is missing"},
      {kFp8Channels, ": 8", ": 4", "must be 32 for MXFP4, or 16 for NVFP4"},
      {kFp8Channels, "channel", "attn_head", R"(strategy is "attn_head")"},
      {kFp8Channels, "channel", "block", "block_structure is missing"},
      {kFp8Channels, ": 8", R"(: 8, "symmetric": false)", "floats have no zero points"},
      {kFp8Channels, "", "", "scale_inv has shape [1,2], but config.json needs [64,1]"},
  };
  for (const Case& bad : cases) {
    RandomCheckpoint checkpoint = Fp8();
    checkpoint.config["quantization_config"] =
        absl::StrReplaceAll(bad.config, {{bad.from, bad.to}});
    EXPECT_THAT(Error(checkpoint), HasSubstr(bad.error)) << bad.to;
  }
}

TEST_F(QuantisedTest, RefusesTensors) {
  struct Case {
    RandomCheckpoint (*checkpoint)();
    std::string name;
    test::RandomTensor tensor;
    const char* error;
  };
  const Case cases[] = {
      {Fp8, kRouter, {{8, 160}, "F8_E4M3"}, "gate.weight_scale_inv is missing"},
      {Fp8, kLastDown, {{160, 64}}, "7.down_proj.weight_scale_inv has no place"},
      {Fp8, kLastDown, {{160, 64}, "F8_E4M3", 0, "000\xff"}, "7.down_proj.weight[0,3] is nan"},
      {Fp8,
       Down("_scale_inv"),
       {{2, 1}, "F32", 0, BytesOf<float>({1, INFINITY})},
       "7.down_proj.weight's scale[1,0] is inf"},
      {Fp8, Down("_scale_inv"), {{2, 1}, "U8"}, "scale_inv has dtype U8"},
      {Fp8, Down("_scale_inv"), {{1}, "F32"}, "has shape [1], but config.json needs [2,1]"},
      {Fp8, Down("_scale"), {{2, 1}, "F32"}, "weight_scale_inv has no place"},
      {Int4, kLastDown, {{160, 64}}, "7.down_proj.weight has no place"},
      {Int4,
       Down("_packed"),
       {{160, 32}, "U8"},
       "weight_packed is MXFP4, but no quantization_config"},
      {Int4, Down("_scale"), {{160, 1}}, "has shape [160,1], but config.json needs [160,2]"},
      {Int4, Down("_scale"), {{160, 2}, "BF16", 0, "\xc0\x7f"}, "scale[0,0] is nan"},
      {Int4, Down("_zero_point"), {{20, 2}, "I32"}, "weight_zero_point has no place"},
      {Int4, Down("_shape"), {{2}, "I32", 0, BytesOf<int32_t>({160, 60})}, "shape is [160,60]"},
      {Int4,
       Down("_g_idx"),
       {{64}, "I32", 0, BytesOf<int32_t>({0, 2})},
       "g_idx puts column 1 in group 2, but there are 2"},
      {Int4,
       Down("_g_idx"),
       {{64}, "I32", 0, BytesOf<int32_t>({1})},
       "column 32 in group 1, but that is full"},
      {Nvfp4, Down("_scale"), {{160, 4}, "F8_E4M3", 0, "\x38\x7f"}, "scale[0,1] is 127"},
      {Nvfp4, Down("_scale_2"), {{1}, "F32", 0, BytesOf<float>({NAN})}, "global scale is nan"},
      {Nvfp4, Down("_scale_2"), {{2}, "F32"}, "weight_scale_2 has shape [2]"},
      {Nvfp4, kLastModule + ".pre_quant_scale", {{64}}, "pre_quant_scale has no place"},
      {Gptq, kLastModule + ".bias", {{160}, "F16"}, "down_proj.bias has no place"},
      {Gptq, kLastModule + ".g_idx", {{64}, "I32", 0, BytesOf<int32_t>({0, 1})}, "no desc_act"},
      {Gptq,
       kLastModule + ".qweight",
       {{6, 160}, "I32"},
       "has shape [6,160], but config.json needs [8,160]"},
      {Mxfp4, kMxfp4Scales, {{4, 64, 1}, "U8", 0, "\x7f\xff"}, "scale[1,0] is 255"},
      {Mxfp4, kMxfp4Scales, {{4, 64, 1}}, "down_proj_scales has dtype BF16"},
  };
  for (const Case& bad : cases) {
    RandomCheckpoint checkpoint = bad.checkpoint();
    EXPECT_EQ(Error(checkpoint), "OK");
    checkpoint.tensors[bad.name] = bad.tensor;
    EXPECT_THAT(Error(checkpoint), HasSubstr(bad.error)) << bad.name;
  }

  RandomCheckpoint checkpoint = Fp8();
  checkpoint.tensors.erase(Down("_scale_inv"));
  EXPECT_THAT(Error(checkpoint), HasSubstr("7.down_proj.weight_scale_inv is missing"));
  checkpoint = Int4();
  checkpoint.config["quantization_config"] =
      absl::StrReplaceAll(kInt4, {{"32", R"(32, "symmetric": false)"}});
  EXPECT_THAT(Error(checkpoint), HasSubstr("weight_zero_point is missing"));
}

TEST_F(QuantisedTest, AnUnsupportedQuantisationMattersOnlyToTheTensorsThatHaveIt) {
  RandomCheckpoint plain = test::Qwen2Moe(), quantised = Fp8();
  plain.config["quantization_config"] = R"({"quant_method": "hqq"})";
  EXPECT_EQ(Error(plain), "OK");
  quantised.config["quantization_config"] = absl::StrReplaceAll(
      kFp8Channels,
      {{R"("channel"}})",
        R"("block", "block_structure": [128, 128]}}, "h": {"weights": {"num_bits": 3}})"}});
  EXPECT_EQ(Error(quantised), "OK");
  quantised.config["quantization_config"] = plain.config["quantization_config"];
  EXPECT_THAT(Error(quantised), AllOf(HasSubstr(R"(is "hqq")"), HasSubstr("with --quantize")));
}

TEST_F(QuantisedTest, RefusesAnOddWidthInAwq) {
  RandomCheckpoint checkpoint = test::Qwen2Moe({.hidden = 33, .intermediate = 64});
  checkpoint.config["quantization_config"] = R"({"quant_method": "awq", "group_size": -1})";
  const std::string module = "model.layers.0.mlp.experts.7.up_proj";
  checkpoint.tensors.erase(module + ".weight");
  checkpoint.tensors[module + ".qweight"] = {{33, 8}, "I32"};
  checkpoint.tensors[module + ".scales"] = {{1, 64}, "F16"};
  checkpoint.tensors[module + ".qzeros"] = {{1, 8}, "I32"};
  EXPECT_THAT(Error(checkpoint), HasSubstr("33 columns, but its packing needs a multiple of 2"));
}

TEST_F(QuantisedTest, ModelOptsOwnFileStandsInForTheConfig) {
  RandomCheckpoint checkpoint = Nvfp4();
  checkpoint.config.erase("quantization_config");
  EXPECT_THAT(Error(checkpoint), HasSubstr("is NVFP4, but no quantization_config"));
  test::WriteFile(dir_ / "hf_quant_config.json", R"({"quantization": {"quant_algo": "W4A8_AWQ"}})");
  EXPECT_THAT(Checkpoint::Open(dir_).status().ToString(),
              HasSubstr(R"(hf_quant_config.json: quantization.quant_algo is "W4A8_AWQ")"));
  test::WriteFile(dir_ / "hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})");
  EXPECT_EQ(Checkpoint::Open(dir_).status().ToString(), "OK");
}

TEST_F(QuantisedTest, WarnsOfExpertsThatNoOneFormatHolds) {
  RandomCheckpoint checkpoint = Fp8();
  EXPECT_THAT(Open(checkpoint).value().warnings(), testing::IsEmpty());
  checkpoint.tensors[kLastDown] = {{160, 64}};
  checkpoint.tensors.erase(Down("_scale_inv"));
  EXPECT_EQ(Describe(checkpoint)["formats"].dump(), R"(["unquantised"])");
  EXPECT_THAT(Open(checkpoint).value().warnings(),
              testing::ElementsAre(HasSubstr("7.down_proj.weight is unquantised, but ")));
}

TEST_F(QuantisedTest, QuantisesAnyFiniteWeights) {
  const auto down = [&](float weight, ExpertdWeightFormat format, ExpertdDType dtype) {
    RandomCheckpoint checkpoint = test::Qwen2Moe({.hidden = 160, .intermediate = 64});
    checkpoint.tensors[kLastDown] = {{160, 64}, "F32", 0, BytesOf<float>({weight})};
    Write(checkpoint);
    const Checkpoint opened = Checkpoint::Open(dir_, dtype, {}, {}, format).value();
    Converter converter;
    const auto source = opened.ReadExpert(opened.layers().at(0).routed.back(), converter).down;
    if (!converter.status().ok()) return absl::StatusOr<double>(converter.status());
    const uint8_t code = *static_cast<uint8_t*>(source.values.data);
    const double level = format == EXPERTD_WEIGHTS_FP8
                             ? Fp8ToFloat(code, EXPERTD_F8_E4M3FN)
                             : code % 16 - *static_cast<uint8_t*>(source.zeros.data);
    return absl::StatusOr<double>(level * ops::LoadFloat(source.scales, {0, 0}));
  };
  for (const ExpertdWeightFormat format : {EXPERTD_WEIGHTS_FP8, EXPERTD_WEIGHTS_INT4}) {
    for (const float weight : {0.0f, 1e-20f, -0.3f, 7.0f, -1e25f}) {
      EXPECT_NEAR(down(weight, format, EXPERTD_BF16).value(), weight, std::abs(weight) / 256);
    }
    EXPECT_THAT(down(NAN, format, EXPERTD_BF16).status().ToString(),
                HasSubstr("7.down_proj.weight[0,0] is nan, which cannot be quantised"));
  }
  EXPECT_THAT(down(1e7, EXPERTD_WEIGHTS_INT4, EXPERTD_F16).status().ToString(),
              HasSubstr("finite in f16"));
}

TEST_F(QuantisedTest, TakesAColumnOrderThatReordersNothing) {
  std::vector<int32_t> groups(32, 0);
  groups.resize(64, 1);
  for (const std::string& pattern : {BytesOf(groups), BytesOf<int32_t>({-1})}) {
    RandomCheckpoint checkpoint = Int4();
    checkpoint.tensors[Down("_g_idx")] = {{64}, "I32", 0, pattern};
    EXPECT_EQ(Error(checkpoint), "OK");
  }
}

TEST_F(QuantisedTest, RefusesScalesThatTwoGroupSizesExplain) {
  RandomCheckpoint checkpoint = Int4();
  checkpoint.tensors.at("model.layers.0.mlp.experts.0.gate_proj.weight_scale").shape = {64, 2};
  checkpoint.config["quantization_config"] = absl::StrReplaceAll(
      kInt4, {{"32}}", R"(96}}, "h": {"weights": {"num_bits": 4, "group_size": 128}})"}});
  EXPECT_THAT(Error(checkpoint), HasSubstr("could be int4 1x96 or int4 1x128"));
}

}  // namespace
}  // namespace expertd::service
