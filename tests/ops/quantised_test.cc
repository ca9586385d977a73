// Quantised tensors as frontends hold them: what they stand for, and what is refused.

#include <cmath>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/tensor.h"
#include "kernels/ops/weight_format.h"
#include "kernels/reference/fused_moe.h"
#include "kernels/reference/weights.h"

namespace expertd::ops {
namespace {

constexpr uint8_t kFp8One = 0x38;

absl::StatusOr<ExpertdExpertsSpec> Spec(const StackedExperts& stacked) {
  return MakeSpec(stacked, *MakeActivation({}));
}

// Of the last expert.
struct Dequantised {
  explicit Dequantised(const StackedExperts& stacked) : spec(Spec(stacked).value()) {
    const ExpertSlice slice(stacked, spec.experts - 1);
    const ExpertdExpertSource& s = slice.source();
    const auto load = [&](const ExpertdMatrixSource& matrix, std::vector<Row>& rows) {
      for (int64_t n = 0; n < matrix.values.shape[0]; ++n)
        rows.push_back(LoadWeights(spec, matrix, n));
    };
    load(s.gate, gate);
    load(s.up, up);
    load(s.down, down);
  }

  std::pair<int, int> group() const { return {spec.group_rows, spec.group_columns}; }

  ExpertdExpertsSpec spec;
  std::vector<Row> gate, up, down;
};

Row Head(const Row& row, int count) { return {row.begin(), row.begin() + count}; }

class Quantised : public testing::Test {
 protected:
  ExpertdTensor Bytes(ExpertdDType dtype, Dims shape, uint8_t byte) {
    ExpertdTensor tensor = DenseView(nullptr, dtype, shape);
    tensor.data = store_.emplace_back(ElementCount(tensor) * ElementBytes(dtype), byte).data();
    return tensor;
  }

  // 1, 2, 3, ... in row-major order.
  ExpertdTensor Counting(Dims shape, ExpertdDType dtype = EXPERTD_F32) {
    const ExpertdTensor tensor = Bytes(dtype, shape, 0);
    const ExpertdTensor flat = DenseView(tensor.data, dtype, {ElementCount(tensor)});
    for (int64_t i = 0; i < flat.shape[0]; ++i) StoreFloat(flat, {i}, static_cast<double>(i + 1));
    return tensor;
  }

  // Two experts of ones, so that each weight stands for its scale.
  StackedExperts Fp8(int64_t hidden, int64_t intermediate, Dims w13_scale, Dims w2_scale) {
    return {.w13 = Bytes(EXPERTD_F8_E4M3FN, {2, 2 * intermediate, hidden}, kFp8One),
            .w2 = Bytes(EXPERTD_F8_E4M3FN, {2, hidden, intermediate}, kFp8One),
            .format = EXPERTD_WEIGHTS_FP8,
            .w13_scale = Counting(w13_scale),
            .w2_scale = Counting(w2_scale)};
  }

  // H = 64 and I = 32, in both.
  StackedExperts Mxfp4() {
    return {.w13 = Bytes(EXPERTD_U8, {1, 64, 2, 16}, 0x22),
            .w2 = Bytes(EXPERTD_U8, {1, 64, 16}, 0x22),
            .format = EXPERTD_WEIGHTS_MXFP4,
            .w13_scale = Bytes(EXPERTD_U8, {1, 64, 2}, 127),
            .w2_scale = Bytes(EXPERTD_U8, {1, 64, 1}, 127)};
  }
  StackedExperts Int4() {
    return {.w13 = Bytes(EXPERTD_I32, {1, 64, 8}, 0x99),
            .w2 = Bytes(EXPERTD_U8, {1, 64, 16}, 0x99),
            .format = EXPERTD_WEIGHTS_INT4,
            .w13_scale = Counting({1, 64, 2}),
            .w2_scale = Counting({1, 64, 1}, EXPERTD_BF16)};
  }
  // Ones under group scales of one, so that each weight stands for its global scale.
  StackedExperts Nvfp4() {
    return {.w13 = Bytes(EXPERTD_U8, {2, 64, 32}, 0x22),
            .w2 = Bytes(EXPERTD_U8, {2, 64, 2, 8}, 0x22),
            .format = EXPERTD_WEIGHTS_NVFP4,
            .w13_scale = Bytes(EXPERTD_U8, {2, 64, 4}, kFp8One),
            .w2_scale = Bytes(EXPERTD_F8_E4M3FN, {2, 64, 2}, kFp8One),
            .w13_global_scale = Counting({2, 2}),
            .w2_global_scale = Counting({2}, EXPERTD_BF16)};
  }

 private:
  std::deque<std::vector<uint8_t>> store_;
};

void ExpectRefusal(const StackedExperts& stacked, const char* message) {
  const absl::StatusOr<ExpertdExpertsSpec> spec = Spec(stacked);
  EXPECT_EQ(spec.ok() ? CheckValues(stacked, *spec) : spec.status(),
            absl::InvalidArgumentError(message));
}

TEST_F(Quantised, BlocksThatLineUpStayBlocks) {
  StackedExperts stacked = Fp8(160, 256, {2, 4, 2}, {2, 2, 2});
  stacked.layout = GateLayout::kUpFirst;
  const Dequantised w(stacked);
  EXPECT_EQ(w.group(), std::pair(128, 128));
  EXPECT_EQ((Row{w.up[127][127], w.up[127][128], w.up[128][0], w.gate[0][0], w.gate[255][159]}),
            (Row{9, 10, 11, 13, 16}));
  EXPECT_EQ((Row{w.down[127][128], w.down[159][127]}), (Row{6, 7}));
  EXPECT_EQ(ExpertsBytes(w.spec), 2 * (3 * 160 * 256 + 12 * 4));
}

TEST_F(Quantised, BlocksAcrossGateAndUpBecomeRows) {
  const Dequantised straddling(Fp8(160, 96, {2, 2, 2}, {2, 2, 1}));
  EXPECT_EQ(straddling.group(), std::pair(1, 128));
  EXPECT_EQ((Row{straddling.gate[95][128], straddling.up[31][0], straddling.up[32][0]}),
            (Row{6, 5, 7}));
  StackedExperts stacked = Fp8(128, 128, {2, 2, 1}, {2, 1, 1});
  stacked.layout = GateLayout::kInterleaved;
  const Dequantised w(stacked);
  EXPECT_EQ(w.group(), std::pair(1, 128));
  EXPECT_EQ((Row{w.gate[63][0], w.up[63][0], w.gate[64][0], w.up[64][0]}), (Row{3, 3, 4, 4}));
}

TEST_F(Quantised, ScalesByTensorOrRow) {
  StackedExperts stacked = Fp8(160, 3, {2, 2}, {2});
  for (const GateLayout layout : {GateLayout::kGateFirst, GateLayout::kInterleaved}) {
    stacked.layout = layout;
    const Dequantised w(stacked);
    EXPECT_EQ(w.group(), std::pair(1, 0));
    EXPECT_EQ((Row{w.gate[1][0], w.gate[2][159], w.up[0][0], w.down[159][2]}), (Row{3, 3, 4, 2}));
  }
  const Dequantised rows(Fp8(160, 3, {2, 6, 1}, {2, 160}));
  EXPECT_EQ(rows.group(), std::pair(1, 0));
  EXPECT_EQ((Row{rows.gate[1][159], rows.up[1][0], rows.down[9][2]}), (Row{8, 11, 170}));
  const Dequantised mixed(Fp8(160, 160, {2}, {2, 2, 2}));
  EXPECT_EQ(mixed.group(), std::pair(1, 128));
  EXPECT_EQ((Row{mixed.up[159][159], mixed.down[128][128]}), (Row{2, 8}));
}

TEST_F(Quantised, Mxfp4HasItsLowNibbleFirst) {
  StackedExperts stacked = Mxfp4();
  stacked.layout = GateLayout::kInterleaved;
  for (int j = 0; j < 8; ++j) StoreInt(stacked.w13, {0, 3, 0, j}, 0x10 + 0x22 * j);
  StoreInt(stacked.w13_scale, {0, 3, 0}, 128);
  StoreInt(stacked.w13_scale, {0, 3, 1}, 0);
  const Dequantised w(stacked);
  EXPECT_EQ(Head(w.up[1], 16), (Row{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}));
  EXPECT_EQ((Row{w.up[1][32], w.gate[1][32], w.down[63][31]}), (Row{0x1p-127, 1, 1}));
  EXPECT_EQ(ExpertsBytes(w.spec), 3 * 64 * (16 + 1));
}

TEST_F(Quantised, Nvfp4HasAGlobalScaleForEachProjection) {
  StackedExperts stacked = Nvfp4();
  StoreInt(stacked.w13_scale, {1, 32, 1}, 0x7e);
  StoreInt(stacked.w13_scale, {1, 32, 2}, 1);
  const Dequantised w(stacked);
  EXPECT_EQ((Row{w.gate[0][0], w.up[0][15], w.up[0][16], w.up[0][32], w.down[63][31]}),
            (Row{3, 4, 4 * 448, 4 * 0x1p-9, 2}));
  EXPECT_EQ(ExpertsBytes(w.spec), 2 * 3 * (64 * (16 + 2) + 4));

  for (const GateLayout layout : {GateLayout::kUpFirst, GateLayout::kInterleaved}) {
    stacked.layout = layout;
    EXPECT_EQ(Dequantised(stacked).gate[5][0], layout == GateLayout::kUpFirst ? 4 : 3);
  }
  stacked.w13_global_scale = Counting({2});
  const Dequantised alike(stacked);
  EXPECT_EQ((Row{alike.gate[5][0], alike.up[5][0]}), (Row{2, 2}));
}

TEST_F(Quantised, Nvfp4Refusals) {
  StackedExperts s = Nvfp4();
  StoreFloat(s.w2_global_scale, {1}, INFINITY);
  ExpectRefusal(s, "w2_global_scale[1] is inf, but a scale must be finite in f32");
  StoreInt(s.w13_scale, {1, 7, 3}, 0xb8);
  ExpectRefusal(
      s, "w13_scale[1,7,3] is 184 as a byte, but an e4m3fn scale must be neither negative nor NaN");
  s.w13_global_scale = Counting({2, 3});
  ExpectRefusal(s, "w13_global_scale has shape [2,3], but needs [2,2]");
  s.w13_global_scale = {};
  ExpectRefusal(s, "w13_global_scale is missing");

  s = Mxfp4();
  s.w2_global_scale = Counting({1});
  ExpectRefusal(s, "MXFP4 weights take no w2_global_scale");
}

TEST_F(Quantised, Int8IsSignedAndMxfp8HasExponents) {
  StackedExperts stacked = {.w13 = Bytes(EXPERTD_U8, {1, 64, 64}, 0xff),
                            .w2 = Bytes(EXPERTD_U8, {1, 64, 32}, 0x80),
                            .format = EXPERTD_WEIGHTS_INT8,
                            .w13_scale = Counting({1, 64}),
                            .w2_scale = Counting({1, 64, 1})};
  const Dequantised int8(stacked);
  EXPECT_EQ(int8.group(), std::pair(1, 0));
  EXPECT_EQ((Row{int8.gate[2][63], int8.down[1][0]}), (Row{-3, -256}));

  stacked.format = EXPERTD_WEIGHTS_MXFP8;
  stacked.w13 = Bytes(EXPERTD_F8_E4M3FN, {1, 64, 64}, kFp8One);
  stacked.w13_scale = Bytes(EXPERTD_U8, {1, 64, 2}, 127);
  stacked.w2_scale = Bytes(EXPERTD_U8, {1, 64, 1}, 127);
  StoreInt(stacked.w13_scale, {0, 2, 1}, 124);
  const Dequantised mxfp8(stacked);
  EXPECT_EQ((Row{mxfp8.gate[2][31], mxfp8.gate[2][32]}), (Row{1, 0.125}));
  StoreInt(stacked.w2_scale, {0, 5, 0}, 247);
  ExpectRefusal(stacked, "w2_scale[0,5,0] is 247, but above 246 a weight could overflow bf16");
  stacked.dtype = EXPERTD_F16;
  ExpectRefusal(stacked, "the activations are f16, but MXFP8 weights need bf16 or f32");
}

TEST_F(Quantised, Int4SubtractsItsZeroPoint) {
  StackedExperts stacked = Int4();
  StoreInt(stacked.w13, {0, 1, 0}, 0xf9876210);
  const Dequantised symmetric(stacked);
  EXPECT_EQ(symmetric.group(), std::pair(1, 32));
  EXPECT_EQ(Head(symmetric.gate[1], 8), (Row{-24, -21, -18, -6, -3, 0, 3, 21}));

  stacked.w13_zeros = Bytes(EXPERTD_I32, {1, 8, 2}, 0);
  StoreInt(stacked.w13_zeros, {0, 4, 1}, 0xf0000070);
  const Dequantised w(stacked);
  EXPECT_EQ((Row{w.up[1][31], w.up[1][32], w.up[7][32], w.down[4][0]}),
            (Row{9 * 67, 2 * 68, -6 * 80, 5}));
  EXPECT_EQ(ExpertsBytes(w.spec), 3 * 64 * (16 + 2 + 1));
}

TEST_F(Quantised, TheReferenceQuantisesActivationsOnRequest) {
  StackedExperts stacked = Fp8(130, 1, {2}, {2});
  stacked.w13 = Bytes(EXPERTD_F8_E4M3FN, {2, 1, 130}, kFp8One);
  stacked.layout = GateLayout::kNoGate;
  const ExpertSlice slice(stacked, 0);
  HostExperts experts = {MakeSpec(stacked, *MakeActivation({EXPERTD_RELU2})).value(),
                         {slice.source()}};
  // With a scale of 1, e4m3fn has 16 and 18 but no 17. The second group has its own scale.
  Row x(130);
  x[0] = -448, x[1] = 448, x[2] = 17, x[129] = 17;
  EXPECT_EQ(MixExperts(experts, {x}, {{0, 0, 1}}, false)[0][0], 34 * 34);
  experts.quantising = EXPERTD_QUANTISES_TO_FP8;
  EXPECT_NEAR(MixExperts(experts, {x}, {{0, 0, 1}}, false)[0][0], 1088, 1e-3);  // 33^2 in bf16
}

TEST_F(Quantised, WithFourBitWeightsATokenHasOneScale) {
  StackedExperts stacked = {.w13 = Bytes(EXPERTD_U8, {1, 32, 80}, 0x22),
                            .w2 = Bytes(EXPERTD_U8, {1, 160, 16}, 0x22),
                            .format = EXPERTD_WEIGHTS_MXFP4,
                            .w13_scale = Bytes(EXPERTD_U8, {1, 32, 5}, 127),
                            .w2_scale = Bytes(EXPERTD_U8, {1, 160, 1}, 127)};
  stacked.layout = GateLayout::kNoGate;
  const ExpertSlice slice(stacked, 0);
  const HostExperts experts = {MakeSpec(stacked, *MakeActivation({EXPERTD_RELU2})).value(),
                               {slice.source()},
                               EXPERTD_QUANTISES_TO_FP8};
  // Every weight is 1. The scale is the power of two above 300 / 448, under which both 17s are 16.
  Row x(160);
  x[0] = -300, x[1] = 300, x[2] = 17, x[129] = 17;
  EXPECT_EQ(MixExperts(experts, {x}, {{0, 0, 1}}, false)[0][0], 32 * 32 * 32);
}

TEST_F(Quantised, Int8ActivationsFoldAGroupsScalesIntoItsWeights) {
  StackedExperts stacked = Int4();
  StoreInt(stacked.w13, {0, 1, 0}, 0xf9876210);
  StoreInt(stacked.w13, {0, 1, 4}, 0xf9876210);
  const ExpertSlice slice(stacked, 0);
  const Row row = LoadWeightsAsInt8(Spec(stacked).value(), slice.source().gate, 1);
  // The scales are 3 and 4, so a byte counts in steps of 4 / 15.
  EXPECT_EQ((Row{row[0], row[1], row[7]}), (Row{-24, -79 * 4.0 / 15, 79 * 4.0 / 15}));
  EXPECT_EQ((Row{row[32], row[33], row[39]}), (Row{-32, -28, 28}));
}

TEST_F(Quantised, Fp8Refusals) {
  ExpectRefusal(Fp8(160, 160, {2, 4, 2}, {2}),
                "w13_scale has shape [2,4,2], but needs [2,3,2] by block, [2,320,2] by group, "
                "[2,320] by row or [2] by tensor");
  ExpectRefusal(Fp8(8, 8, {3}, {2}), "w13_scale has shape [3], but needs [2]");
  StackedExperts s = Fp8(8, 8, {2}, {2, 8});
  StoreFloat(s.w2_scale, {1, 5}, INFINITY);
  ExpectRefusal(s, "w2_scale[1,5] is inf, but a scale must be finite in f32");
  StoreInt(s.w13, {1, 9, 7}, 0xff);
  ExpectRefusal(s, "w13[1,9,7] is nan, but FP8 weights must be finite");
  s.w2_zeros = Bytes(EXPERTD_U8, {2, 8}, 0);
  ExpectRefusal(s, "FP8 weights take no zero points");
  s.w2_scale = {};
  ExpectRefusal(s, "w2_scale is missing");
  s.w13.dtype = EXPERTD_F8_E4M3FNUZ;
  ExpectRefusal(s, "w13 is f8_e4m3fnuz, but must be f8_e4m3fn or u8");
  s.group_size = 128;
  ExpectRefusal(s, "FP8 weights take no group_size");
  ExpectRefusal({.w13 = Counting({1, 2, 1}, EXPERTD_BF16), .w13_scale = Counting({1})},
                "plain weights take no w13_scale");
}

TEST_F(Quantised, ASpecKeepsToItsFormatsGroups) {
  const auto check = [](ExpertdWeightFormat format, int32_t rows, int32_t columns) {
    return std::string(
        CheckFormat(
            ExpertdExpertsSpec{.format = format, .group_rows = rows, .group_columns = columns})
            .message());
  };
  EXPECT_EQ(check(EXPERTD_WEIGHTS_PLAIN, 1, 0),
            "a scale serves 1 x 0 weights, but plain weights need 0 x 0");
  EXPECT_EQ(check(EXPERTD_WEIGHTS_FP8, 128, 0),
            "a scale serves 128 x 0 weights, but FP8 weights need 128 x 128, 1 x 128 or 1 x 0");
  EXPECT_EQ(check(EXPERTD_WEIGHTS_MXFP4, 1, 64),
            "a scale serves 1 x 64 weights, but MXFP4 weights need 1 x 32");
  EXPECT_NE(check(EXPERTD_WEIGHTS_MXFP4, 1, 0), "");
  EXPECT_NE(check(EXPERTD_WEIGHTS_INT4, 32, 32), "");
  EXPECT_NE(check(EXPERTD_WEIGHTS_INT4, 1, -32), "");
}

TEST_F(Quantised, Mxfp4Refusals) {
  StackedExperts s = Mxfp4();
  StoreInt(s.w13_scale, {0, 60, 1}, 141);
  s.dtype = EXPERTD_F16;
  ExpectRefusal(s, "w13_scale[0,60,1] is 141, but above 140 a weight could overflow f16");
  s.dtype = EXPERTD_BF16;
  StoreInt(s.w13_scale, {0, 60, 1}, 255);
  ExpectRefusal(s, "w13_scale[0,60,1] is 255, which is MXFP4's NaN");
  s.w13_scale.shape[2] = 1;
  ExpectRefusal(s, "w13_scale has shape [1,64,1], but groups of 32 columns need [1,64,2]");
  s.w2.shape[2] = 8;
  ExpectRefusal(s, "w2 has shape [1,64,8], but w13 [1,64,2,16] needs [1,64,16]");
  s.w13.shape[1] = 48;
  ExpectRefusal(s, "the intermediate width is 24, but MXFP4 weights need a multiple of 32");
  s.w13.strides[2] = 17;
  ExpectRefusal(s, "w13's blocks are 17 bytes apart, but must be 16");
}

TEST_F(Quantised, AnInt4GroupIsInferredOnlyIfTheShapesSettleIt) {
  const auto of_width = [&](int64_t hidden, int64_t groups) -> StackedExperts {
    return {.w13 = Bytes(EXPERTD_U8, {1, 64, hidden / 2}, 0x99),
            .w2 = Bytes(EXPERTD_U8, {1, hidden, 16}, 0x99),
            .format = EXPERTD_WEIGHTS_INT4,
            .w13_scale = Counting({1, 64, groups}),
            .w2_scale = Counting({1, hidden, 1})};
  };
  EXPECT_EQ(Spec(of_width(384, 4)).value().group_columns, 96);
  StackedExperts s = of_width(192, 2);
  ExpectRefusal(
      s,
      "w13_scale has 2 groups a row, which fits groups of 96 columns and of 128: give group_size");
  for (const int size : {96, 128}) {
    s.group_size = size;
    EXPECT_EQ(Spec(s).value().group_columns, size);
  }
}

TEST_F(Quantised, Int4Refusals) {
  StackedExperts s = Int4();
  s.w2_zeros = Bytes(EXPERTD_U8, {1, 64, 1}, 16);
  ExpectRefusal(s, "w2_zeros[0,0,0] is 16, but a zero point must be from 0 to 15");
  s.dtype = EXPERTD_F16;
  StoreFloat(s.w13_scale, {0, 2, 1}, 70000);
  ExpectRefusal(s, "w13_scale[0,2,1] is 70000, but a scale must be finite in f16");
  s.w13_zeros = Bytes(EXPERTD_I32, {1, 64, 2}, 0);
  ExpectRefusal(s, "w13_zeros has shape [1,64,2], but needs [1,8,2]");
  s.w13_scale = Counting({1, 64, 3});
  ExpectRefusal(s,
                "w13_scale has 3 groups a row, which do not split 64 columns into equal "
                "multiples of 32: give group_size");
  s.group_size = 24;
  ExpectRefusal(s,
                "a scale serves 1 x 24 weights, but INT4 weights need 1 x 0 or 1 x a multiple of "
                "32, up to 65536");
}

}  // namespace
}  // namespace expertd::ops
