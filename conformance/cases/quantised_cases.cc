// The cases of FusedMoe on quantised weights.

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "conformance/cases/fused_moe_recipe.h"
#include "conformance/table.h"
#include "kernels/reference/rows.h"

namespace expertd::conformance {
namespace {

using ops::GateLayout;

constexpr ExpertdWeightFormat kFp8 = EXPERTD_WEIGHTS_FP8;
constexpr ExpertdWeightFormat kInt4 = EXPERTD_WEIGHTS_INT4;

struct Format {
  const char* name;
  Quantisation how;

  bool takes_f16() const { return FormatTraitsOf(how.format).takes_f16; }
};

constexpr Format kFp8Block = {"fp8_block", {kFp8, 128, 128}};
constexpr Format kFp8Group = {"fp8_group", {kFp8, 1, 128}};
constexpr Format kFp8Channel = {"fp8_channel", {.format = kFp8, .scales = EXPERTD_BF16}};
constexpr Format kFp8Tensor = {"fp8_tensor", {kFp8, Quantisation::kTensor}};
constexpr Format kFp8Projection = {"fp8_projection", {kFp8, Quantisation::kProjection}};
constexpr Format kMxfp4 = {"mxfp4", {EXPERTD_WEIGHTS_MXFP4, 1, 32}};
constexpr Format kInt4By32 = {
    "int4_g32", {.format = kInt4, .group_columns = 32, .packed = true, .scales = EXPERTD_BF16}};
constexpr Format kInt4By32Zeros = {"int4_g32_zeros",
                                   {.format = kInt4, .group_columns = 32, .zero_points = true}};
constexpr Format kInt4By64 = {"int4_g64",
                              {.format = kInt4, .group_columns = 64, .scales = EXPERTD_F16}};
constexpr Format kInt4By96Zeros = {"int4_g96_zeros",
                                   {.format = kInt4, .group_columns = 96, .zero_points = true}};
constexpr Format kInt4By128 = {"int4_g128",
                               {.format = kInt4, .group_columns = 128, .packed = true}};
constexpr Format kInt4By128Zeros = {
    "int4_g128_zeros",
    {.format = kInt4, .group_columns = 128, .zero_points = true, .packed = true}};
constexpr Format kInt4Channel = {"int4_channel", {kInt4}};
constexpr Format kInt4ChannelZeros = {"int4_channel_zeros", {.format = kInt4, .zero_points = true}};
constexpr Format kNvfp4 = {
    "nvfp4", {.format = EXPERTD_WEIGHTS_NVFP4, .group_columns = 16, .global_halves = true}};
constexpr Format kNvfp4Subnormal = {
    "nvfp4_subnormal",
    {.format = EXPERTD_WEIGHTS_NVFP4, .group_columns = 16, .values = Fp8Values::kSubnormal}};
constexpr Format kMxfp8 = {"mxfp8", {EXPERTD_WEIGHTS_MXFP8, 1, 32}};
constexpr Format kInt8By32 = {
    "int8_g32", {.format = EXPERTD_WEIGHTS_INT8, .group_columns = 32, .scales = EXPERTD_BF16}};
constexpr Format kInt8By128 = {"int8_g128", {.format = EXPERTD_WEIGHTS_INT8, .group_columns = 128}};
constexpr Format kInt8Channel = {"int8_channel", {EXPERTD_WEIGHTS_INT8}};
constexpr Format kInt4ActOrder = {
    "int4_act_order",
    {.format = kInt4, .group_columns = 64, .zero_points = true, .act_order = true}};
constexpr Format kInt8ActOrder = {
    "int8_act_order", {.format = EXPERTD_WEIGHTS_INT8, .group_columns = 32, .act_order = true}};

// One of each that a kernel is likely to treat apart.
constexpr Format kChief[] = {kFp8Block, kFp8Channel, kMxfp4, kInt4By32, kInt4By128Zeros, kNvfp4};

FusedMoe Moe(const Format& format, int64_t hidden, int64_t intermediate) {
  return {.weights = {.experts = 3,
                      .hidden = hidden,
                      .intermediate = intermediate,
                      .quantisation = format.how},
          .uneven_x = true};
}

// With hundreds of tokens, two experts share them. The reference is what takes the time, so then
// only every fifth is judged, unless the case lists its own.
void Add(Table& table, const Format& format, const std::string& what, const FusedMoe& moe,
         std::initializer_list<int64_t> token_counts) {
  for (const int64_t tokens : token_counts) {
    FusedMoe sized = moe;
    sized.tokens = {tokens};
    if (tokens > 200) {
      sized.weights.experts = 2;
      sized.k = 1;
      for (int64_t t = tokens - 1; t >= 0 && moe.judged.empty(); t -= 5) sized.judged.push_back(t);
    }
    const std::string name = absl::StrCat("FusedMoe/", tokens > 200 ? "heavy_" : "", "quantised_",
                                          format.name, "_", what, "_t", tokens);
    const bool direct = moe.addend || moe.weights.dtype == EXPERTD_F32 || format.how.act_order;
    direct ? table.AddDirect(name, sized) : table.Add(name, sized);
  }
}

void AddTokenCounts(Table& table) {
  for (const Format& format : kChief) {
    FusedMoe moe = Moe(format, 256, 256);
    Add(table, format, "bf16", moe, {1, 2, 5, 16, 70});
    FusedMoe whole = moe;
    whole.judged = ops::ListTokens({}, 600);
    Add(table, format, "bf16", whole, {600});
    moe.weights.dtype = EXPERTD_F16;
    if (format.takes_f16()) Add(table, format, "f16", moe, {1, 16, 70, 600});
    moe.weights.dtype = EXPERTD_F32;
    Add(table, format, "f32", moe, {2, 30});
  }
  for (const Format& format : {kFp8Group, kFp8Tensor, kFp8Projection, kInt4By32Zeros, kInt4By64,
                               kInt4By96Zeros, kInt4By128, kInt4Channel, kInt4ChannelZeros,
                               kNvfp4Subnormal, kMxfp8, kInt8By32, kInt8By128, kInt8Channel}) {
    FusedMoe moe = Moe(format, 160, 192);
    Add(table, format, "bf16", moe, {1, 16, 420});
    moe.weights.dtype = EXPERTD_F16;
    if (format.takes_f16()) Add(table, format, "f16", moe, {2, 70});
  }
  for (const Format& format : {kMxfp8, kInt8By32}) {
    FusedMoe moe = Moe(format, 96, 160);
    moe.weights.quantisation.zero_scales = true;
    moe.weights.b13 = moe.weights.b2 = EXPERTD_F32;
    Add(table, format, "zero_scales_biased", moe, {1, 70, 300});
    moe.weights.dtype = EXPERTD_F32;
    Add(table, format, "f32", moe, {2, 30});
  }
}

// The last group of a row is partial, and FP8's blocks straddle gate and up unless I is 128.
void AddWidths(Table& table) {
  const std::pair<int64_t, int64_t> widths[] = {{32, 32},  {96, 160},  {160, 128}, {704, 96},
                                                {96, 704}, {2880, 32}, {32, 2880}};
  for (const Format& format : kChief) {
    for (const auto& [hidden, intermediate] : widths) {
      FusedMoe moe = Moe(format, hidden, intermediate);
      moe.weights.experts = 2;
      const bool wide = hidden + intermediate > 1000;
      if (wide) moe.judged = {0, 1, 2};
      const std::string what = absl::StrCat("h", hidden, "_i", intermediate);
      Add(table, format, what, moe, {3});
      if (wide) moe.judged = {0, 63, 64, 127, 128, 200, 255, 256, 299};
      Add(table, format, what, moe, {300});
    }
  }
  for (const Format& format : {kFp8Block, kFp8Channel}) {
    Add(table, format, "h131_i37", Moe(format, 131, 37), {5, 300});
    Add(table, format, "h200_i136", Moe(format, 200, 136), {5, 300});
  }
}

// FP8 weights take quantised activations only where both widths are multiples of 128, and tokens
// are many.
void AddQuantisedOptions(Table& table, const Format& format) {
  const auto add = [&](const char* what, void (*change)(FusedMoe&)) {
    FusedMoe moe = Moe(format, 160, 128);
    change(moe);
    Add(table, format, what, moe, {5, 300});
    if (format.how.format != kFp8) return;
    moe.weights.hidden = 384;
    if (moe.weights.intermediate % 128 != 0) moe.weights.intermediate = 384;
    Add(table, format, absl::StrCat(what, "_h384"), moe, {401});
  };
  add("up_first_biased", [](FusedMoe& moe) {
    moe.weights.gate = GateLayout::kUpFirst;
    moe.weights.b13 = EXPERTD_F32;
    moe.weights.b2 = EXPERTD_F16;
  });
  add("interleaved_swigluoai", [](FusedMoe& moe) {
    moe.weights.gate = GateLayout::kInterleaved;
    moe.weights.activation = {EXPERTD_SWIGLUOAI};
    moe.weights.b13 = moe.weights.b2 = EXPERTD_BF16;
    moe.weights.gain = 4;
    moe.weights.quantisation.packed = true;
  });
  add("no_gate", [](FusedMoe& moe) {
    moe.weights.gate = GateLayout::kNoGate;
    moe.weights.activation = {EXPERTD_RELU2};
    moe.weights.intermediate = 160;
    moe.weights.b13 = EXPERTD_BF16;
  });
  add("gelu", [](FusedMoe& moe) { moe.weights.activation = {EXPERTD_GELU}; });
  add("skipped_slots", [](FusedMoe& moe) {
    moe.k = 4;
    moe.spread = Spread::kHoles;
    moe.global_experts = 4;
    moe.mapped = true;
    moe.weights.b2 = EXPERTD_F32;
  });
  add("weight_on_input", [](FusedMoe& moe) {
    moe.k = 1;
    moe.weight_on_input = true;
  });
  add("unaligned_f32_addend", [](FusedMoe& moe) {
    moe.layout = Layout::kUnaligned;
    moe.f32_out = moe.addend = true;
  });
  add("zero_scales", [](FusedMoe& moe) { moe.weights.quantisation.zero_scales = true; });
  add("high_scales", [](FusedMoe& moe) { moe.weights.gain = 1000; });
  add("low_scales", [](FusedMoe& moe) { moe.weights.gain = 0.001; });
  add("padded_six_runs", [](FusedMoe& moe) {
    moe.layout = Layout::kPadded;
    moe.spread = Spread::kSkewed;
    moe.runs = 6;
  });

  FusedMoe moe = Moe(format, 160, 128);
  moe.tokens = {3, 0, 70, 1};
  moe.varied = true;
  table.AddDirect(absl::StrCat("FusedMoe/quantised_", format.name, "_segments"), moe);
  moe = Moe(format, 64, 32);
  moe.weights.experts = 60;
  moe.k = 8;
  Add(table, format, "e60_k8", moe, {1, 70});
}

// One token, with enough slices of its experts for one, two and three blocks on an H100's SM.
void AddSlices(Table& table) {
  for (const Format& format :
       {Format{"none", {}}, kFp8Block, kMxfp4, kInt4By32Zeros, kNvfp4, kInt8By32}) {
    for (const int64_t intermediate : {768, 1536, 2880}) {
      FusedMoe moe = Moe(format, 2880, intermediate);
      moe.weights.experts = moe.k = 8;
      moe.tokens = {1};
      moe.runs = 5;
      table.AddDirect(absl::StrCat("FusedMoe/large_gpu_slices_", format.name, "_i", intermediate),
                      moe);
    }
  }
}

// Each of a token's experts gathers it in another order, so the slots must not be confused.
void AddActOrder(Table& table) {
  const auto add = [&](const char* what, void (*change)(FusedMoe&)) {
    FusedMoe moe = Moe(kInt4ActOrder, 288, 96);
    moe.k = 3;
    change(moe);
    Add(table, kInt4ActOrder, what, moe, {1, 5, 70});
  };
  add("bf16", [](FusedMoe&) {});
  add("f16", [](FusedMoe& moe) { moe.weights.dtype = EXPERTD_F16; });
  add("f32", [](FusedMoe& moe) { moe.weights.dtype = EXPERTD_F32; });
  add("no_gate", [](FusedMoe& moe) { moe.weights.gate = GateLayout::kNoGate; });
  add("unaligned", [](FusedMoe& moe) { moe.layout = Layout::kUnaligned; });
  add("expert_map", [](FusedMoe& moe) {
    moe.spread = Spread::kHoles;
    moe.global_experts = 4;
    moe.mapped = true;
  });
  add("first_expert", [](FusedMoe& moe) {
    moe.first_expert = 1;
    moe.global_experts = 4;
  });
  add("weight_on_input", [](FusedMoe& moe) {
    moe.k = 1;
    moe.weight_on_input = true;
  });
  Add(table, kInt8ActOrder, "bf16", Moe(kInt8ActOrder, 160, 64), {1, 70, 300});

  FusedMoe moe = Moe(kInt4ActOrder, 160, 128);
  moe.tokens = {3, 0, 70, 1};
  moe.varied = true;
  table.AddDirect("FusedMoe/quantised_int4_act_order_segments", moe);
}

// GEMMs count an MXFP4 row in units of its top scale.
void AddTopScales(Table& table) {
  FusedMoe moe = Moe(kMxfp4, 160, 128);
  moe.weights.quantisation.huge_scale_of_zeros = true;
  Add(table, kMxfp4, "huge_scale_of_zeros", moe, {5, 70});
}

void AddFp8Values(Table& table) {
  for (const auto& [what, values] : {std::pair{"subnormal", Fp8Values::kSubnormal},
                                     std::pair{"every_code", Fp8Values::kEveryCode}}) {
    FusedMoe moe = Moe(kFp8Group, 160, 128);
    moe.weights.quantisation.values = values;
    Add(table, kFp8Group, absl::StrCat(what, "_bf16"), moe, {5, 300});
    moe.weights.dtype = EXPERTD_F16;
    Add(table, kFp8Group, absl::StrCat(what, "_f16"), moe, {5, 300});
  }
}

}  // namespace

void AddQuantisedCases(Table& table) {
  AddTokenCounts(table);
  AddWidths(table);
  for (const Format& format : kChief) AddQuantisedOptions(table, format);
  AddActOrder(table);
  AddTopScales(table);
  AddFp8Values(table);
  AddSlices(table);
}

}  // namespace expertd::conformance
