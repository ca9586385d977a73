// What the conformance table cannot see of AMX's kernels with INT8 activations.

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/abi/base/half.h"
#include "kernels/cpu/moe/experts.h"
#include "kernels/cpu/runtime/host.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/ops/tensor.h"

#if defined(__x86_64__)

namespace expertd::cpu {
namespace {

constexpr int64_t kHidden = 544, kWidth = 288;

// One random INT4 expert. Gives [tokens, kHidden] for as many tokens as `x` has.
std::vector<float> CallInt8(Device& device, std::vector<uint16_t> x) {
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<uint8_t> codes(kHidden * kWidth / 2);
  std::vector<uint16_t> scales(kHidden * kWidth / 32);
  for (uint8_t& code : codes) code = random() >> 8;
  for (uint16_t& scale : scales) scale = FloatToBf16(random() % 100 * 1e-4f - 3e-3f);
  const auto matrix = [&](int64_t rows, int64_t columns) -> ExpertdMatrixSource {
    return {.values = ops::DenseView(codes.data(), EXPERTD_U8, {rows, columns / 2}),
            .scales = ops::DenseView(scales.data(), EXPERTD_BF16, {rows, columns / 32})};
  };
  Experts experts(device, {.experts = 1,
                           .hidden = kHidden,
                           .intermediate = kWidth,
                           .dtype = EXPERTD_BF16,
                           .gated = 1,
                           .activation = {EXPERTD_SILU, INFINITY},
                           .format = EXPERTD_WEIGHTS_INT4,
                           .group_rows = 1,
                           .group_columns = 32});
  ExpertdError error;
  EXPECT_EQ(experts.Allocate(&error), EXPERTD_OK) << error.message;
  experts.Store(0, {matrix(kWidth, kHidden), matrix(kWidth, kHidden), matrix(kHidden, kWidth)});

  const int64_t tokens = std::ssize(x) / kHidden;
  std::vector<float> weights(tokens, 1), out(x.size());
  std::vector<int32_t> ids(tokens);
  ExpertdStatusRecord status;  // No id is bad, so it is never read.
  const ExpertdMoeSegment segment = {
      .x = ops::DenseView(x.data(), EXPERTD_BF16, {tokens, kHidden}),
      .topk_weights = ops::DenseView(weights.data(), EXPERTD_F32, {tokens, 1}),
      .topk_ids = ops::DenseView(ids.data(), EXPERTD_I32, {tokens, 1}),
      .out = ops::DenseView(out.data(), EXPERTD_F32, {tokens, kHidden}),
      .status = &status};
  const ExpertdMoeSegment* const segments[] = {&segment};
  const FusedMoeCall call({.experts = reinterpret_cast<const ExpertdExperts*>(&experts),
                           .segments = segments,
                           .segment_count = 1,
                           .global_experts = 1},
                          kAmxInt8);
  Pages scratch;
  EXPECT_EQ(MapPages(ScratchBytes(device, call), &scratch, &error), EXPERTD_OK) << error.message;
  Run(device, call, scratch.get());
  return out;
}

std::vector<uint16_t> Tokens(int64_t count) {
  std::minstd_rand random(2);  // NOLINT(bugprone-random-generator-seed)
  std::vector<uint16_t> x(count * kHidden);
  for (uint16_t& value : x) value = FloatToBf16(random() % 2001 * 1e-3f - 1);
  return x;
}

class Int8Activations : public testing::Test {
 protected:
  void SetUp() override {
    const std::string& refusal = alone_.choice.Refusal(kAmx);
    if (!refusal.empty()) GTEST_SKIP() << refusal;
  }

  Device alone_{nullptr, {{AllowedCpus(), 1}}};
};

TEST_F(Int8Activations, BitsDependOnNeitherThreadsNorBatch) {
  const std::vector<float> expected = CallInt8(alone_, Tokens(200));
  Device device(nullptr, {{AllowedCpus(), 5}});
  for (const int64_t tokens : {1, 17, 70}) {
    const std::vector<float> out = CallInt8(device, Tokens(tokens));
    EXPECT_TRUE(std::equal(out.begin(), out.end(), expected.begin())) << tokens << " tokens";
  }
}

TEST_F(Int8Activations, AnInputThatIsNotFiniteSpoilsItsOwnTokenAlone) {
  for (const float bad : {NAN, -INFINITY}) {
    std::vector<uint16_t> x(2 * kHidden);
    x[kHidden - 1] = FloatToBf16(bad);
    const std::vector<float> out = CallInt8(alone_, x);
    EXPECT_TRUE(
        std::all_of(out.begin(), out.begin() + kHidden, [](float v) { return std::isnan(v); }));
    EXPECT_EQ(std::count(out.begin() + kHidden, out.end(), 0.0f), kHidden);
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif
