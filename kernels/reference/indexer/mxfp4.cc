#include "kernels/reference/indexer/mxfp4.h"

#include <algorithm>
#include <cmath>

namespace expertd::ops {
namespace {

constexpr int kGroup = 32, kE2m1Sign = 8, kBias = 127;
constexpr double kMagnitudes[kE2m1Sign] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

int EncodeE2m1(double value) {
  if (std::isnan(value)) return kE2m1Sign - 1;
  int code = 0;
  for (; code < kE2m1Sign - 1; ++code) {
    const double middle = (kMagnitudes[code] + kMagnitudes[code + 1]) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && code % 2 == 0)) break;
  }
  return std::signbit(value) ? code + kE2m1Sign : code;
}

}  // namespace

void EncodeMxfp4(const Row& row, uint8_t* values, uint8_t* scales) {
  for (size_t first = 0; first < row.size(); first += kGroup) {
    double amax = 0;
    for (size_t i = first; i < first + kGroup; ++i) amax = std::fmax(amax, std::abs(row[i]));
    const double exact = std::ceil(std::log2(double{static_cast<float>(amax) / 6}));
    const int exponent = std::clamp(exact, -126.0, 127.0);
    scales[first / kGroup] = exponent + kBias;
    for (size_t i = first; i < first + kGroup; i += 2) {
      values[i / 2] = EncodeE2m1(std::ldexp(row[i], -exponent)) +
                      16 * EncodeE2m1(std::ldexp(row[i + 1], -exponent));
    }
  }
}

Row DecodeMxfp4(const uint8_t* values, const uint8_t* scales, int64_t count) {
  Row row(count);
  for (int64_t i = 0; i < count; ++i) {
    const int code = i % 2 == 0 ? values[i / 2] % 16 : values[i / 2] / 16;
    const int scale = scales[i / kGroup];
    const double size =
        scale == 255 ? NAN : std::ldexp(kMagnitudes[code % kE2m1Sign], scale - kBias);
    row[i] = code < kE2m1Sign ? size : -size;
  }
  return row;
}

}  // namespace expertd::ops
