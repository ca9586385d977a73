#include "service/checkpoint/formats/quantise.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/abi/base/fp8.h"
#include "kernels/ops/tensor.h"
#include "kernels/ops/weight_format.h"
#include "service/base/threads.h"

namespace expertd::service {
namespace {

constexpr int kBlock = 128;  // FP8's rows and columns to a scale, and the rows of a thread's task.
constexpr int kGroup = 32;   // INT4's columns to a scale.

// Calls work(first row) for each band of kBlock rows, on as many threads as help and can start.
template <typename Work>
void ForEachBand(int64_t rows, const Work& work) {
  std::atomic<int64_t> next = 0;
  const auto run = [&] {
    for (int64_t top = 0; (top = next.fetch_add(kBlock)) < rows;) work(top);
  };
  const int64_t count = std::min<int64_t>(std::thread::hardware_concurrency(), rows / kBlock);
  std::vector<std::jthread> helpers;
  for (int64_t i = 1; i < count; ++i) {
    absl::StatusOr<std::jthread> helper = StartThread("quantising", run);
    if (helper.ok()) helpers.push_back(*std::move(helper));
  }
  run();
}

template <typename T>
T* Row(const ExpertdTensor& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.strides[0];
}

// The largest weight of each block becomes 448.
void QuantiseFp8Band(const ExpertdTensor& weights, int64_t top, const ExpertdMatrixSource& out) {
  const int64_t bottom = std::min(top + kBlock, weights.shape[0]);
  for (int64_t left = 0; left < weights.shape[1]; left += kBlock) {
    const int64_t width = std::min<int64_t>(kBlock, weights.shape[1] - left);
    uint32_t largest = 0;  // Sizes are ordered as their bits are, and integers vectorise.
    for (int64_t row = top; row < bottom; ++row) {
      const float* const in = Row<float>(weights, row) + left;
      for (int64_t i = 0; i < width; ++i) largest = std::max(largest, FloatBits(in[i]) & INT32_MAX);
    }
    const float scale = std::max(FloatOfBits(largest), 1e-30f) / Fp8Limit(EXPERTD_F8_E4M3FN);
    Row<float>(out.scales, top / kBlock)[left / kBlock] = scale;
    for (int64_t row = top; row < bottom; ++row) {
      const float* const in = Row<float>(weights, row) + left;
      uint8_t* const codes = Row<uint8_t>(out.values, row) + left;
      for (int64_t i = 0; i < width; ++i) codes[i] = FloatToFp8(in[i] / scale, EXPERTD_F8_E4M3FN);
    }
  }
}

// An INT4 group's sixteen levels are (0 to 15, less `zero`) times `scale`.
struct Levels {
  float scale = 0;
  float zero = 0;

  // The nearest level to weight = steps * scale, counted from the zero point.
  float Nearest(float steps) const {
    constexpr float kRounder = 0x1.8p23;  // Adding it leaves no bits for a fraction.
    const float above = steps > -zero ? steps : -zero;
    return (above < 15 - zero ? above : 15 - zero) + kRounder - kRounder;
  }
};

// Tries several spans of the levels, wider and narrower than the group, refits each one's scale to
// the codes that it gives by least squares, and keeps the one with the least squared error.
//
// A weight's error counts in proportion to its square plus the group's mean square. With equal
// counts the search clips the large weights, which costs the logits more than it gains them.
Levels FitLevels(const float* weights) {
  constexpr float kSpans[] = {14, 14.3, 14.6, 14.9, 15.2, 15.5, 15.8, 16.1};  // In steps.
  constexpr int kTries = std::size(kSpans);
  float low = 0, high = 0;
  for (int i = 0; i < kGroup; ++i) {
    low = std::min(low, weights[i]);
    high = std::max(high, weights[i]);
  }
  const float range = high - low;
  if (range < 1e-30f) return {};

  float units[kGroup], mean_square = 0;  // In units of the range, whose squares cannot underflow.
  for (int i = 0; i < kGroup; ++i) units[i] = weights[i] / range;
  for (const float unit : units) mean_square += unit * unit / kGroup;

  // The tries are the inner loop, so that each is a SIMD lane.
  float zeros[kTries], products[kTries] = {}, squares[kTries] = {};
  const float middle = (high + low) / 2 / range;
  for (int t = 0; t < kTries; ++t) zeros[t] = Levels().Nearest(7.5f - middle * kSpans[t]);
  for (const float unit : units) {
    const float importance = mean_square + unit * unit;
    for (int t = 0; t < kTries; ++t) {
      const float level = Levels{.zero = zeros[t]}.Nearest(unit * kSpans[t]);
      products[t] += importance * level * unit;
      squares[t] += importance * level * level;
    }
  }
  // The squared error is a constant, less products^2 / squares.
  Levels best;
  float most = 0;
  for (int t = 0; t < kTries; ++t) {
    const float scale = products[t] / squares[t];
    if (scale * products[t] > most) {
      most = scale * products[t];
      best = {scale * range, zeros[t]};
    }
  }
  return best;
}

void QuantiseInt4Band(const ExpertdTensor& weights, int64_t top, const ExpertdMatrixSource& out) {
  for (int64_t row = top; row < std::min(top + kBlock, weights.shape[0]); ++row) {
    for (int64_t group = 0; group < out.scales.shape[1]; ++group) {
      const float* const in = Row<float>(weights, row) + group * kGroup;
      const Levels levels = FitLevels(in);
      ops::StoreFloat(out.scales, {row, group}, levels.scale);
      Row<uint8_t>(out.zeros, row)[group] = levels.zero;
      // The codes are for the scale as it has been rounded.
      const double scale = ops::LoadFloat(out.scales, {row, group});
      const float steps = scale == 0 ? 0 : 1 / scale;
      uint8_t codes[kGroup];
      for (int i = 0; i < kGroup; ++i) codes[i] = levels.Nearest(in[i] * steps) + levels.zero;
      uint8_t* const bytes = Row<uint8_t>(out.values, row) + group * kGroup / 2;
      for (int64_t i = 0; i < kGroup / 2; ++i) bytes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
  }
}

absl::Status CheckQuantisable(const std::string& name, const ExpertdTensor& weights) {
  constexpr float kLargest = 1e30;  // A range of these, and a scale in bf16, stay finite.
  const absl::Span<const float> all(Row<float>(weights, 0), ops::ElementCount(weights));
  const auto* const bad =
      std::ranges::find_if(all, [](float weight) { return !(std::abs(weight) <= kLargest); });
  if (bad == all.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name,
                                                 ops::PositionText(weights, bad - all.begin()),
                                                 " is ", *bad, ", which cannot be quantised"));
}

}  // namespace

Encoding QuantisedEncoding(ExpertdWeightFormat format) {
  if (format == EXPERTD_WEIGHTS_FP8) return {format, kBlock, kBlock};
  return {.format = format, .group_rows = 1, .group_columns = kGroup, .zero_points = true};
}

ExpertdMatrixSource Quantise(const std::string& name, const ExpertdTensor& weights,
                             const ExpertdExpertsSpec& spec, Converter& converter) {
  converter.Add(CheckQuantisable(name, weights));
  if (!converter.status().ok()) return {};
  const FormatTraits& traits = FormatTraitsOf(spec.format);
  const int64_t rows = weights.shape[0], columns = weights.shape[1];
  const auto grid = ops::ScalesShape(spec, rows, columns);
  const ExpertdMatrixSource out = {
      .values = converter.Allocate(traits.storage, {rows, columns / traits.values_per_element()}),
      .scales = converter.Allocate(ScaleDType(spec), grid),
      .zeros = spec.zero_points ? converter.Allocate(EXPERTD_U8, grid) : ExpertdTensor{}};
  const auto band = spec.format == EXPERTD_WEIGHTS_FP8 ? QuantiseFp8Band : QuantiseInt4Band;
  ForEachBand(rows, [&](int64_t top) { band(weights, top, out); });
  converter.Add(ops::CheckScaleValues(name + "'s scale", out.scales, spec));
  return out;
}

}  // namespace expertd::service
