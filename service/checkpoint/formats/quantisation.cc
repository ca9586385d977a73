#include "service/checkpoint/formats/quantisation.h"

#include "absl/strings/str_cat.h"
#include "kernels/ops/limits.h"

namespace expertd::service {
namespace {

constexpr Encoding kFp8Blocks = {EXPERTD_WEIGHTS_FP8, 128, 128};
constexpr Encoding kFp8Rows = {EXPERTD_WEIGHTS_FP8, 1, 0};
constexpr Encoding kMxfp4 = {EXPERTD_WEIGHTS_MXFP4, 1, 32};

void CheckBlockSize(Config& config, const char* key) {
  if (config.Integers(key) == std::vector<int64_t>{128, 128}) return;
  config.Refuse(key, "only [128,128] is supported");
}

std::vector<Scheme> Fp8Schemes(Config& config) {
  config.Choice("fmt", {"e4m3"});
  config.Choice("activation_scheme", {"dynamic", "static"});
  const Scheme blocks = {
      .encoding = kFp8Blocks,
      .exponent_scales = config.Choice("scale_fmt", {"float", "ue8m0"}) != "float"};
  // Left out, the size means blocks to transformers and whole tensors to vLLM.
  if (!config.Has("weight_block_size")) return {{.encoding = kFp8Rows, .per_tensor = true}, blocks};
  CheckBlockSize(config, "weight_block_size");
  return {blocks};
}

// compressed-tensors infers a strategy that is left out.
std::string Strategy(Config& weights) {
  const int64_t size = weights.Integer("group_size", 0, -1, ops::kMaxWidth);
  return weights.Text("strategy", size > 0 ? "group" : size < 0 ? "channel" : "tensor");
}

Scheme Fp8Scheme(Config& weights) {
  weights.Integer("num_bits", 8, 8, 8);
  if (!weights.Flag("symmetric", true)) weights.Refuse("symmetric", "FP8 has no zero points");
  const std::string strategy = Strategy(weights);
  if (strategy == "block") {
    CheckBlockSize(weights, "block_structure");
    return {kFp8Blocks};
  }
  if (strategy != "channel" && strategy != "tensor") {
    weights.Refuse("strategy", "FP8 is supported per block, channel or tensor");
  }
  return {.encoding = kFp8Rows, .per_tensor = strategy == "tensor"};
}

Scheme Int4Scheme(Config& weights) {
  weights.Integer("num_bits", 8, 4, 4);
  Encoding encoding = {.format = EXPERTD_WEIGHTS_INT4,
                       .group_rows = 1,
                       .zero_points = !weights.Flag("symmetric", true)};
  const std::string strategy = Strategy(weights);
  if (strategy == "group") {
    const int32_t unit = encoding.traits().groups.columns;
    encoding.group_columns = weights.Integer("group_size", 0, unit, ops::kMaxWidth);
    if (encoding.group_columns % unit != 0) {
      weights.Refuse("group_size", absl::StrCat("must be a multiple of ", unit));
    }
  } else if (strategy != "channel") {
    weights.Refuse("strategy", "INT4 is supported per group or channel");
  }
  return {encoding};
}

std::vector<Scheme> CompressedTensorsSchemes(Config& config) {
  if (!config.Section("transform_config").Keys().empty()) {
    config.Refuse("transform_config", "transforms are not supported");
  }
  config.Section("sparsity_config").Choice("format", {"dense"});
  std::vector<Scheme> schemes;
  Config groups = config.Section("config_groups");
  for (const std::string& name : groups.Keys()) {
    Config group = groups.Section(name.c_str());
    if (!group.Has("weights")) continue;  // It quantises only activations.
    (group.Has("format") ? group : config)
        .Choice("format",
                {"float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"});
    Config weights = group.Section("weights");
    const bool integer = weights.Choice("type", {"int", "float"}) == "int";
    schemes.push_back(integer ? Int4Scheme(weights) : Fp8Scheme(weights));
  }
  return schemes;
}

}  // namespace

std::string EncodingText(const Encoding& encoding) {
  const FormatTraits& traits = encoding.traits();
  if (!traits.quantised()) return "unquantised";
  if (traits.groups.fixed()) return traits.keyword;
  return absl::StrCat(traits.keyword, " ",
                      encoding.group_columns == 0
                          ? "per row"
                          : absl::StrCat(encoding.group_rows, "x", encoding.group_columns),
                      encoding.zero_points ? " with zero points" : "");
}

std::vector<Scheme> ReadSchemes(const Config& config) {
  Config quantization = config.Quantization();
  if (quantization.Keys().empty()) return {};
  const std::string method = quantization.Text("quant_method", "");
  if (method == "fp8") return Fp8Schemes(quantization);
  if (method == "mxfp4") return {{kMxfp4}};
  if (method == "compressed-tensors") return CompressedTensorsSchemes(quantization);
  quantization.Refuse("quant_method", "the supported methods are fp8, mxfp4, compressed-tensors");
  return {};
}

}  // namespace expertd::service
