#include "service/checkpoint/formats/quantisation.h"

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/ops/limits.h"

namespace expertd::service {
namespace {

constexpr Scheme kFp8Tensor = {{EXPERTD_WEIGHTS_FP8, 0, 0}};
constexpr Scheme kFp8Rows = {{EXPERTD_WEIGHTS_FP8, 1, 0}};
constexpr Scheme kFp8Blocks = {{EXPERTD_WEIGHTS_FP8, 128, 128}};
constexpr Scheme kMxfp4 = {{EXPERTD_WEIGHTS_MXFP4, 1, 32}};
constexpr Scheme kMxfp8 = {{EXPERTD_WEIGHTS_MXFP8, 1, 32}};
constexpr Scheme kNvfp4 = {{EXPERTD_WEIGHTS_NVFP4, 1, 16}};

// Keeps the schemes if nothing has been refused in `settings`, which has a status of its own.
void Add(const Config& settings, std::initializer_list<Scheme> found, Schemes& schemes) {
  schemes.unsupported.Update(settings.status());
  for (const Scheme& scheme : found) {
    if (!settings.status().ok() || absl::c_linear_search(schemes.supported, scheme)) continue;
    schemes.supported.push_back(scheme);
  }
}

// Libraries write -1 for whole rows.
int32_t GroupSize(Config& settings, int32_t fallback, const char* key = "group_size") {
  return std::max<int64_t>(settings.Integer(key, fallback, -1, ops::kMaxWidth), 0);
}

ExpertdWeightFormat IntegerFormat(Config& settings, const char* key, int64_t fallback) {
  const int64_t bits = settings.Integer(key, fallback, 1, 32);
  if (bits != 4 && bits != 8) settings.Refuse(key, "only INT4 and INT8 are supported");
  return bits == 4 ? EXPERTD_WEIGHTS_INT4 : EXPERTD_WEIGHTS_INT8;
}

Encoding Blocks(Config& settings, const char* key, ExpertdWeightFormat format) {
  const auto size = settings.Integers(key).value_or(std::vector<int64_t>());
  const auto in_range = [](int64_t side) { return side >= 1 && side <= ops::kMaxWidth; };
  if (size.size() == 2 && absl::c_all_of(size, in_range)) {
    return {format, static_cast<int32_t>(size[0]), static_cast<int32_t>(size[1])};
  }
  settings.Refuse(key, "must be a block's rows and columns, such as [128,128]");
  return {};
}

// ModelOpt

void ReadAlgorithm(Config settings, const char* key, Schemes& schemes) {
  const std::pair<std::string_view, Scheme> known[] = {
      {"FP8", kFp8Tensor},
      {"W8A16_FP8", kFp8Tensor},
      {"FP8_PER_CHANNEL_PER_TOKEN", kFp8Rows},
      {"FP8_PB_WO", kFp8Blocks},
      {"FP8_BLOCK_SCALES", kFp8Blocks},
      {"MXFP8", kMxfp8},
      {"NVFP4", kNvfp4},
      {"W4A16_NVFP4", kNvfp4},
      {"INT8_PB_WO", {{EXPERTD_WEIGHTS_INT8, 1, GroupSize(settings, 128)}}}};
  const std::string algorithm = absl::AsciiStrToUpper(settings.Text(key, ""));
  schemes.fp8_weights_only |= algorithm == "W8A16_FP8" || algorithm == "FP8_PB_WO";
  for (const auto& [name, scheme] : known) {
    if (name == algorithm) return Add(settings, {scheme}, schemes);
  }
  const auto name = [](std::string* out, const auto& entry) { out->append(entry.first); };
  settings.Refuse(key, "ModelOpt's supported formats are " + absl::StrJoin(known, ", ", name));
  Add(settings, {}, schemes);
}

void ReadModelOpt(Config settings, Schemes& schemes) {
  if (settings.Has("quantization")) settings = settings.Section("quantization");
  if (!absl::EqualsIgnoreCase(settings.Text("quant_algo", ""), "MIXED_PRECISION")) {
    return ReadAlgorithm(settings, "quant_algo", schemes);
  }
  const Config layers = settings.Section("quantized_layers");
  for (const std::string& name : layers.Keys()) {
    ReadAlgorithm(layers.Section(name.c_str()).Apart(), "quant_algo", schemes);
  }
  Add(settings, {}, schemes);
}

// fp8 and mxfp8

// ModelOpt adds its keys to these methods' settings when it has quantised the experts anew.
void ReadRequantisedExperts(const Config& settings, Schemes& schemes) {
  if (settings.Has("quant_algo")) ReadModelOpt(settings.Apart(), schemes);
  if (settings.Has("moe_quant_algo")) ReadAlgorithm(settings.Apart(), "moe_quant_algo", schemes);
}

void ReadFp8(Config settings, Schemes& schemes) {
  ReadRequantisedExperts(settings, schemes);
  Add(settings, {kMxfp4}, schemes);  // DeepSeek-V4's experts, of which only their dtype tells.
  schemes.four_bits_with_fp8 = true;
  settings.Choice("fmt", {"e4m3", "float8_e4m3fn"});
  Scheme blocks = kFp8Blocks;
  blocks.exponent_scales = settings.Choice("scale_fmt", {"float", "ue8m0"}) != "float";
  // Left out, the size means blocks to transformers and whole tensors to vLLM.
  if (!settings.Has("weight_block_size")) return Add(settings, {kFp8Tensor, blocks}, schemes);
  blocks.encoding = Blocks(settings, "weight_block_size", EXPERTD_WEIGHTS_FP8);
  if (blocks.exponent_scales && blocks.encoding.group_columns == 32) {
    Add(settings, {{{EXPERTD_WEIGHTS_MXFP8, blocks.encoding.group_rows, 32}}}, schemes);
  }
  Add(settings, {blocks}, schemes);
}

// compressed-tensors

// Fills in the groups. compressed-tensors infers a strategy that is left out.
Encoding Grouped(Config& weights, ExpertdWeightFormat format) {
  const int64_t size = weights.Integer("group_size", 0, -1, ops::kMaxWidth);
  const std::string strategy = weights.Text("strategy", size > 0   ? "group"
                                                        : size < 0 ? "channel"
                                                                   : "tensor");
  if (strategy == "block") return Blocks(weights, "block_structure", format);
  if (strategy == "group" || strategy == "tensor_group") {
    return {format, 1, static_cast<int32_t>(weights.Integer("group_size", 0, 1, ops::kMaxWidth))};
  }
  if (strategy != "channel" && strategy != "tensor") {
    weights.Refuse("strategy", "only tensor, channel, group, tensor_group or block is supported");
  }
  return {format, strategy == "channel" ? 1 : 0, 0};
}

Scheme FloatScheme(Config& weights) {
  if (!weights.Flag("symmetric", true)) weights.Refuse("symmetric", "floats have no zero points");
  const Encoding groups = Grouped(weights, EXPERTD_WEIGHTS_FP8);
  const bool by_32 = groups.group_rows == 1 && groups.group_columns == 32;
  const int64_t bits = weights.Integer("num_bits", 8, 1, 32);
  if (bits == 8) {
    return by_32 && weights.Text("scale_dtype", "").ends_with("uint8") ? kMxfp8 : Scheme{groups};
  }
  if (bits != 4) weights.Refuse("num_bits", "only FP8, MXFP8, MXFP4 and NVFP4 are supported");
  if (!by_32 && (groups.group_rows != 1 || groups.group_columns != 16)) {
    weights.Refuse("group_size", "must be 32 for MXFP4, or 16 for NVFP4");
  }
  return by_32 ? kMxfp4 : kNvfp4;
}

Scheme IntegerScheme(Config& weights, const std::string& storage) {
  const ExpertdWeightFormat format = IntegerFormat(weights, "num_bits", 8);
  // Unpacked, a 4-bit value has a byte to itself.
  Encoding encoding = Grouped(weights, storage == "int-quantized" ? EXPERTD_WEIGHTS_INT8 : format);
  encoding.zero_points = !weights.Flag("symmetric", true);
  if (encoding.zero_points && (encoding.group_rows != 1 || storage == "int-quantized")) {
    weights.Refuse("symmetric", "zero points are supported when packed, per group or channel");
  }
  return {.encoding = encoding, .may_reorder = true};
}

void ReadCompressedTensors(const Config& settings, Schemes& schemes) {
  const Config groups = settings.Section("config_groups");
  std::optional<bool> all_int8, all_w4a8;
  for (const std::string& name : groups.Keys()) {
    Config group = groups.Section(name.c_str()).Apart();
    if (!group.Has("weights")) continue;  // It quantises only activations.
    Config owner = group.Has("format") ? group : settings.Apart();
    const std::string storage =
        owner.Choice("format", {"naive-quantized", "float-quantized", "int-quantized",
                                "pack-quantized", "mxfp8-quantized", "mxfp4-pack-quantized",
                                "nvfp4-pack-quantized", "mixed-precision"});
    Config weights = group.Section("weights");
    const bool integer = weights.Choice("type", {"int", "float"}) == "int";
    const Scheme scheme = integer ? IntegerScheme(weights, storage) : FloatScheme(weights);
    Config inputs = group.Apart().Section("input_activations");
    const std::string input_type = inputs.Text("type", "");
    if (scheme.encoding.format == EXPERTD_WEIGHTS_FP8)
      schemes.fp8_weights_only |= input_type != "float";
    if (scheme.encoding.traits().bits == 4)
      all_w4a8 = all_w4a8.value_or(true) && input_type == "float";
    all_int8 =
        all_int8.value_or(true) && input_type == "int" && inputs.Integer("num_bits", 8, 1, 32) <= 8;
    Add(owner.status().ok() ? group : owner, {scheme}, schemes);
  }
  schemes.int8_activations = all_int8.value_or(false);
  schemes.four_bits_with_fp8 = all_w4a8.value_or(false);
  settings.Section("sparsity_config").Choice("format", {"dense"});
  Add(settings, {}, schemes);
}

// GPTQ, AWQ and AutoRound

// `scheme` with what `settings` change of it.
Scheme Overridden(Config& settings, Scheme scheme) {
  Encoding& encoding = scheme.encoding;
  encoding.format = IntegerFormat(settings, "bits", encoding.traits().bits);
  encoding.group_columns = GroupSize(settings, encoding.group_columns);
  if (settings.Has("sym")) encoding.zero_points = !settings.Flag("sym", true);
  if (settings.Has("desc_act")) scheme.may_reorder = settings.Flag("desc_act", false);
  return scheme;
}

// The object under `modules_key` has settings for modules that differ from the rest.
void ReadPackedIntegers(Config settings, Packing packing, const char* modules_key,
                        Schemes& schemes) {
  if (!settings.status().ok()) return Add(settings, {}, schemes);
  const Config modules = settings.Section(modules_key);
  const Scheme common = Overridden(settings, {{EXPERTD_WEIGHTS_INT4, 1, 128}, packing});
  Add(settings, {common}, schemes);
  for (const std::string& name : modules.Keys()) {
    Config module = modules.Section(name.c_str()).Apart();
    if (module.Integer("bits", 4, 1, 32) >= 16) continue;  // It is not quantised.
    Add(module, {Overridden(module, common)}, schemes);
  }
}

void ReadGptq(Config settings, Schemes& schemes) {
  const char* const key = settings.Has("checkpoint_format") ? "checkpoint_format" : "format";
  const bool v2 = settings.Choice(key, {"gptq", "gptq_v2"}) == "gptq_v2";
  ReadPackedIntegers(settings, v2 ? Packing::kGptqV2 : Packing::kGptq, "dynamic", schemes);
}

void ReadAwq(Config settings, Schemes& schemes) {
  const char* const key = settings.Has("version") ? "version" : "format";
  if (!absl::EqualsIgnoreCase(settings.Text(key, "gemm"), "gemm")) {
    settings.Refuse(key, "only AWQ's gemm layout is supported");
  }
  settings.Integer(settings.Has("w_bit") ? "w_bit" : "bits", 4, 4, 4);
  const int32_t size =
      GroupSize(settings, 128, settings.Has("q_group_size") ? "q_group_size" : "group_size");
  const bool zero_points = settings.Flag("zero_point", true);
  Add(settings, {{{EXPERTD_WEIGHTS_INT4, 1, size, zero_points}, Packing::kAwq}}, schemes);
}

void ReadAutoRound(Config settings, Schemes& schemes) {
  const std::string type = settings.Text("data_type", "int");
  if (type.starts_with("mx_fp")) return Add(settings, {kMxfp4, kMxfp8}, schemes);
  if (type.starts_with("nv_fp")) return Add(settings, {kNvfp4}, schemes);
  settings.Choice("data_type", {"int"});
  const std::string layout = settings.Choice(
      "packing_format",
      {"auto_round:auto_gptq", "auto_round:auto_awq", "auto_round:gptqmodel", "auto_round"});
  if (!settings.Has("packing_format") && !settings.Flag("sym", true)) {
    settings.Refuse("packing_format", "it tells how zero points are stored");
  }
  ReadPackedIntegers(settings,
                     layout == "auto_round:auto_gptq"  ? Packing::kGptq
                     : layout == "auto_round:auto_awq" ? Packing::kAwq
                                                       : Packing::kGptqV2,
                     "extra_config", schemes);
}

// A rotation of a module's input or output need have no tensor in that module.
void RefuseTransforms(Config& settings) {
  for (const char* key : {"transform_config", "rotation_config", "spinquant_config"}) {
    if (settings.Section(key).Keys().empty()) continue;
    settings.Refuse(key, "transforms are not supported; use a checkpoint that was made without");
  }
}

}  // namespace

Schemes ReadSchemes(Config settings) {
  using Reader = std::function<void(const Config&, Schemes&)>;
  const std::pair<std::string_view, Reader> methods[] = {
      {"auto-round", ReadAutoRound},
      {"awq", ReadAwq},
      {"compressed-tensors", ReadCompressedTensors},
      {"fbgemm_fp8", [](const Config& all, Schemes& found) { Add(all, {kFp8Rows}, found); }},
      {"fp8", ReadFp8},
      {"gptq", ReadGptq},
      {"modelopt", ReadModelOpt},
      {"mxfp4", [](const Config& all, Schemes& found) { Add(all, {kMxfp4}, found); }},
      {"mxfp8", [](const Config& all, Schemes& found) {
         ReadRequantisedExperts(all, found);
         Add(all, {kMxfp8}, found);
       }}};
  Schemes schemes;
  if (settings.Keys().empty()) return schemes;
  RefuseTransforms(settings);
  Config apart = settings.Apart();
  const bool modelopt = settings.Has("quantization") || settings.Has("quant_algo");
  std::string method =
      absl::AsciiStrToLower(apart.Text("quant_method", modelopt ? "modelopt" : ""));
  if (method.starts_with("modelopt_")) method = "modelopt";  // vLLM's names for its formats.
  for (const auto& [name, read] : methods) {
    if (name != method) continue;
    read(apart, schemes);
    return schemes;
  }
  const auto name = [](std::string* out, const auto& entry) { out->append(entry.first); };
  apart.Refuse("quant_method", "the supported methods are " + absl::StrJoin(methods, ", ", name));
  return {.unsupported = apart.status()};
}

}  // namespace expertd::service
