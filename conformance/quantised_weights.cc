#include "conformance/quantised_weights.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/abi/base/fp8.h"
#include "kernels/ops/weight_format.h"

namespace expertd::conformance {
namespace {

// From 0 to 1.
double Fraction(Arena& arena) {
  return static_cast<double>(arena.RandomBelow(1 << 20)) / (1 << 20);
}

// Of the values under a scale, before they shrink.
double RootMeanSquare(const Quantisation& how) {
  const ValueEncoding values = FormatTraitsOf(how.format).values;
  if (values == ValueEncoding::kE2m1) return 2.9;
  if (values == ValueEncoding::kUint4) return how.zero_points ? 6.5 : 4.6;
  if (values == ValueEncoding::kInt8) return 74;
  if (how.values == Fp8Values::kBalanced) return 259;
  return how.values == Fp8Values::kSubnormal ? 0.008 : 100;
}

uint8_t RandomFp8(Arena& arena, Fp8Values values, double largest) {
  if (values == Fp8Values::kBalanced) {
    return FloatToFp8(static_cast<float>((2 * Fraction(arena) - 1) * largest), EXPERTD_F8_E4M3FN);
  }
  const int64_t code = arena.RandomBelow(values == Fp8Values::kSubnormal ? 8 : 0x7f);
  return code + 0x80 * arena.RandomBelow(2);
}

// Each scale's multiple of the typical one, in row-major order.
std::vector<double> Factors(Arena& arena, const Quantisation& how, int64_t count) {
  const bool balanced = FormatTraitsOf(how.format).values == ValueEncoding::kE4m3 &&
                        how.values == Fp8Values::kBalanced;
  std::vector<double> factors(count);
  for (double& factor : factors) {
    factor = balanced ? std::exp2(12 * Fraction(arena)) : 3 * std::exp2(-7 * Fraction(arena));
  }
  return factors;
}

ExpertdTensor Scales(Arena& arena, const Quantisation& how, ops::Dims shape,
                     std::vector<double> factors, double typical) {
  for (double& factor : factors) {
    factor *= how.zero_scales && arena.RandomBelow(4) == 0 ? 0 : typical;
  }
  const ScaleEncoding encoding = FormatTraitsOf(how.format).scales;
  if (encoding == ScaleEncoding::kE4m3) {
    return arena.Ints(EXPERTD_F8_E4M3FN, shape, [&](int64_t i) {
      return FloatToFp8(static_cast<float>(factors[i]), EXPERTD_F8_E4M3FN);
    });
  }
  if (encoding == ScaleEncoding::kE8m0) {
    return arena.Ints(EXPERTD_U8, shape, [&](int64_t i) {
      return factors[i] == 0 ? 0 : 127 + std::lround(std::log2(factors[i]));
    });
  }
  const ExpertdTensor scales = arena.Blank(how.scales, shape);
  Fill(scales, {factors.begin(), factors.end()});
  return scales;
}

// From half of `typical` to twice that.
ExpertdTensor GlobalScales(Arena& arena, const Quantisation& how, int64_t experts, double typical) {
  const int64_t shape[] = {experts, 2};
  const ExpertdTensor scales =
      arena.Blank(EXPERTD_F32, ops::Dims(shape, how.global_halves ? 2 : 1));
  std::vector<float> values(ops::ElementCount(scales));
  for (float& value : values)
    value = static_cast<float>(typical * std::exp2(2 * Fraction(arena) - 1));
  if (how.zero_scales) values.back() = 0;
  Fill(scales, {values.begin(), values.end()});
  return scales;
}

}  // namespace

QuantisedStack RandomStack(Arena& arena, const Quantisation& how, ops::Dims shape, double gain) {
  const int64_t experts = shape[0];
  const int64_t rows = shape[1];
  const int64_t columns = shape[2];
  const int64_t group_rows = how.group_rows > 0                        ? how.group_rows
                             : how.group_rows == Quantisation::kTensor ? rows
                                                                       : rows / 2;
  const int64_t group_columns = how.group_columns > 0 ? how.group_columns : columns;
  const int64_t down = ops::GroupCount(rows, group_rows);
  const int64_t across = ops::GroupCount(columns, group_columns);
  std::vector<int64_t> grid = {experts, down, across};
  if (how.group_rows <= 0) grid.resize(how.group_rows == Quantisation::kTensor ? 1 : 2);

  const std::vector<double> factors = Factors(arena, how, experts * down * across);
  const double typical = gain / (std::sqrt(columns) * RootMeanSquare(how));
  const FormatTraits& format = FormatTraitsOf(how.format);
  // Under a global scale, the groups' scales reach e4m3's largest, or else its subnormals.
  const double relative = how.values == Fp8Values::kSubnormal ? 0.01 : 160;
  QuantisedStack stack = {
      .scales = Scales(arena, how, grid, factors, format.global_scale ? relative : typical)};
  if (format.global_scale)
    stack.global_scales = GlobalScales(arena, how, experts, typical / relative);
  const auto below = [&arena](int64_t bound) {
    return [&arena, bound](int64_t) { return arena.RandomBelow(bound); };
  };
  const auto word = below(int64_t{1} << 32);
  if (format.values == ValueEncoding::kE4m3) {
    stack.matrix = arena.Ints(EXPERTD_F8_E4M3FN, shape, [&](int64_t i) {
      const int64_t row = i / columns;
      const int64_t scale_row = row / rows * down + row % rows / group_rows;
      return RandomFp8(arena, how.values,
                       448 / factors[scale_row * across + i % columns / group_columns]);
    });
  } else if (!how.packed || format.bits == 8) {
    stack.matrix = arena.Ints(EXPERTD_U8, {experts, rows, columns * format.bits / 8}, below(256));
  } else if (format.groups.fixed()) {
    stack.matrix = arena.Ints(EXPERTD_U8, {experts, rows, across, group_columns / 2}, below(256));
  } else {
    stack.matrix = arena.Ints(EXPERTD_I32, {experts, rows, columns / 8}, word);
  }
  for (int64_t row = 0; how.huge_scale_of_zeros && row < experts * rows; ++row) {
    ops::StoreInt(stack.scales, {row / rows, row % rows, 1}, 240);
    for (int64_t byte = group_columns / 2; byte < group_columns; ++byte)
      ops::StoreInt(stack.matrix, {row / rows, row % rows, byte}, 0x80);
  }
  if (how.zero_points) {
    stack.zeros = how.packed ? arena.Ints(EXPERTD_I32, {experts, rows / 8, across}, word)
                             : arena.Ints(EXPERTD_U8, grid, below(16));
  }
  return stack;
}

}  // namespace expertd::conformance
