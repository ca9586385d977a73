// The kernels that multiply 4-bit and INT8 weights with activations as integers, on each
// instruction set that has them and that this processor can run.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/abi/base/half.h"
#include "kernels/cpu/moe/pack.h"
#include "kernels/cpu/runtime/isa_choice.h"
#include "kernels/ops/tensor.h"
#include "kernels/reference/weights.h"

namespace expertd::cpu {
namespace {

constexpr int64_t kDepth = 640;

struct Setting {
  const Isa* isa;
  ExpertdExpertsSpec spec;
};

std::vector<Setting> Settings() {
  struct Form {
    ExpertdWeightFormat format;
    int32_t group;
    bool zero_points;
  };
  const Form forms[] = {{EXPERTD_WEIGHTS_MXFP4, 32},       {EXPERTD_WEIGHTS_NVFP4, 16},
                        {EXPERTD_WEIGHTS_INT4, 32},        {EXPERTD_WEIGHTS_INT4, 128},
                        {EXPERTD_WEIGHTS_INT4, 128, true}, {EXPERTD_WEIGHTS_INT8, 128}};
  std::vector<Setting> settings;
  for (const Isa* isa : kIsas) {
    for (const Form& form : forms) {
      const ExpertdExpertsSpec spec = {.dtype = EXPERTD_BF16,
                                       .format = form.format,
                                       .group_rows = 1,
                                       .group_columns = form.group,
                                       .zero_points = form.zero_points};
      const PanelKernel* const kernel = FindKernel(*isa, spec);
      if (kernel != nullptr && kernel->split != nullptr) settings.push_back({isa, spec});
    }
  }
  return settings;
}

using Rows = std::vector<std::vector<float>>;

// One panel, whose scales are all 1.
class IntegerProducts : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    const std::string refusal = IsaChoice(GetParam().isa->name).Refusal(*GetParam().isa);
    if (!refusal.empty()) GTEST_SKIP() << refusal;
  }

  void Store(const std::function<uint8_t()>& next_byte) {
    const FormatTraits& format = FormatTraitsOf(spec_.format);
    const int64_t row_bytes = kDepth * format.bits / 8, groups = kDepth / spec_.group_columns;
    values_.resize(columns_ * row_bytes);
    std::ranges::generate(values_, next_byte);
    const uint16_t one = format.scales == ScaleEncoding::kE8m0   ? 0x7f7f
                         : format.scales == ScaleEncoding::kE4m3 ? 0x3838
                                                                 : FloatToBf16(1);
    scales_.assign(columns_ * groups, one);
    zeros_.resize(columns_ * groups);
    for (uint8_t& zero : zeros_) zero = random_() % 16;
    source_ = {.values = ops::DenseView(values_.data(), EXPERTD_U8, {columns_, row_bytes}),
               .scales = ops::DenseView(scales_.data(), ScaleDType(spec_), {columns_, groups}),
               .zeros = ops::DenseView(zeros_.data(), EXPERTD_U8, {columns_, groups}),
               .global_scale = 1};
    PackPanel();
  }

  // Of an even input.
  void SetWeightsToZero(int64_t input) {
    const FormatTraits& format = FormatTraitsOf(spec_.format);
    for (int64_t n = 0; n < columns_; ++n) {
      const int zero = spec_.zero_points ? zeros_[(n * kDepth + input) / spec_.group_columns]
                                         : format.default_zero;
      values_[(n * kDepth + input) * format.bits / 8] = zero;
    }
    PackPanel();
  }

  void PackPanel() {
    panel_.assign(kernel_.block.Bytes(kDepth, spec_.group_columns, columns_), 0);
    char* start = panel_.data();
    const PackedMatrix matrix = {.depth = kDepth,
                                 .block_depth = spec_.group_columns,
                                 .columns = columns_,
                                 .outputs = columns_,
                                 .panels = 1,
                                 .starts = &start};
    Pack(spec_, kernel_, source_, {matrix, 0, 0, 0});
  }

  // [rows, columns]
  std::vector<float> Multiply(const Rows& rows) const {
    std::vector<float> out = Multiply(kernel_, rows);
    if (kernel_.for_many_rows != nullptr) {
      const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
      EXPECT_TRUE(std::ranges::equal(out, Multiply(*kernel_.for_many_rows, rows), same))
          << "the kernel for many rows gives other bits";
    }
    return out;
  }

  std::vector<float> Multiply(const PanelKernel& kernel, Rows rows) const {
    std::vector<const void*> starts;
    for (std::vector<float>& row : rows) {
      kernel.split(row.data(), kDepth, spec_.group_columns);
      starts.push_back(row.data());
    }
    std::vector<float> out(rows.size() * columns_);
    kernel.multiply({.rows = starts,
                     .panels = panel_.data(),
                     .panel_count = 1,
                     .depth = kDepth,
                     .block_depth = spec_.group_columns,
                     .dtype = EXPERTD_BF16,
                     .out = reinterpret_cast<char*>(out.data()),
                     .out_pitch = columns_ * ElementBytes(EXPERTD_F32)});
    return out;
  }

  // The relative error of the row's products.
  double Error(const std::vector<float>& row) const {
    const std::vector<float> out = Multiply({row});
    double apart = 0, size = 0;
    for (int64_t n = 0; n < columns_; ++n) {
      const double exact = ops::Dot(ops::LoadWeights(spec_, source_, n), {row.begin(), row.end()});
      apart += std::pow(out[n] - exact, 2);
      size += std::pow(exact, 2);
    }
    return apart == 0 ? 0 : std::sqrt(apart / size);
  }

  std::vector<float> NormalRow(float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> row(kDepth);
    for (float& value : row) value = normal(random_);
    return row;
  }

  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  const ExpertdExpertsSpec spec_ = GetParam().spec;
  const int64_t columns_ = GetParam().isa->panel_columns;

 private:
  const PanelKernel& kernel_ = *FindKernel(*GetParam().isa, spec_);
  std::vector<uint8_t> values_, zeros_;
  std::vector<uint16_t> scales_;
  ExpertdMatrixSource source_ = {};
  std::vector<char> panel_;
};

INSTANTIATE_TEST_SUITE_P(, IntegerProducts, testing::ValuesIn(Settings()), [](const auto& info) {
  const ExpertdExpertsSpec& spec = info.param.spec;
  return std::string(info.param.isa->name) + "_" + FormatTraitsOf(spec.format).keyword + "_" +
         std::to_string(spec.group_columns) + (spec.zero_points ? "_zeros" : "");
});

TEST_P(IntegerProducts, KeepThirteenBitsAtAnySize) {
  Store(std::ref(random_));
  for (const float deviation : {1e-25f, 1.0f, 1e30f}) {
    EXPECT_LT(Error(NormalRow(deviation)), 0x1p-11) << deviation;
  }
}

TEST_P(IntegerProducts, AnOutlierThatCarriesNoWeightSparesItsNeighbours) {
  Store(std::ref(random_));
  std::vector<float> row = NormalRow(1);
  SetWeightsToZero(200);
  row[200] = 10000;
  EXPECT_LT(Error(row), 0x1p-9);
}

TEST_P(IntegerProducts, TheLargestWeightsAndTermsDoNotOverflow) {
  for (const uint8_t byte : {0x77, 0xff, 0x7f, 0x80}) {
    Store([byte] { return byte; });
    // In steps of 2^-12, these have the largest high term and the largest low one, of either sign.
    for (const float steps : {8191.75f, -8191.75f, 8127.0f, -8128.0f, 8128.0f}) {
      EXPECT_LT(Error(std::vector<float>(kDepth, steps * 0x1p-12f)), 0x1p-14) << steps;
    }
  }
}

TEST_P(IntegerProducts, ARowsBitsDoNotDependOnTheOthers) {
  Store(std::ref(random_));
  Rows rows;
  std::vector<float> alone;
  for (int count = 1; count <= 12; ++count) {
    rows.push_back(NormalRow(count));
    if (count % 2 == 0) rows.back()[count * 50] = 5000;
    const std::vector<float> out = Multiply({rows.back()});
    alone.insert(alone.end(), out.begin(), out.end());
    EXPECT_TRUE(Multiply(rows) == alone) << count << " rows";
  }
}

TEST_P(IntegerProducts, AnInputThatIsNotFiniteSpoilsItsOwnRowAlone) {
  Store(std::ref(random_));
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    Rows rows = {NormalRow(1), std::vector<float>(kDepth)};
    rows[0][77] = bad;
    const std::vector<float> out = Multiply(rows);
    EXPECT_TRUE(
        std::all_of(out.begin(), out.begin() + columns_, [](float v) { return std::isnan(v); }));
    EXPECT_EQ(std::count(out.begin() + columns_, out.end(), 0.0f), columns_);
  }
}

}  // namespace
}  // namespace expertd::cpu
