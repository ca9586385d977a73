// A row of an expert's image (kernels/abi/base/image.h), as a source of tile.h.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_IMAGE_ROW_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_IMAGE_ROW_H_

#include <cstdint>

#include "kernels/abi/base/fp8.h"
#include "kernels/abi/base/image.h"
#include "kernels/gpu/portable/base/tile.h"

namespace expertd::portable {

struct ImageWeights : ImageMatrix {
  ValueEncoding values;
  ScaleEncoding scale_encoding;
  int32_t default_zero;
  ExpertdDType dtype;

  static ImageWeights Of(const ImageMatrix& matrix, const ExpertdExpertsSpec& spec) {
    const FormatTraits& format = FormatTraitsOf(spec.format);
    return {matrix, format.values, format.scales, format.default_zero, spec.dtype};
  }

  // Counted through all panels.
  EXPERTD_DEVICE int PlaceOf(int row, bool up) const { return gated ? 2 * row + up : row; }
  EXPERTD_DEVICE float BiasAt(int image, int place) const {
    return bias == nullptr ? 0 : Bias(image, 0)[place];
  }
};

// Quantised values are scaled in f32 and rounded once to the activations' dtype. FP8 is decoded
// in software, so e4m3fn weights serve as they are on a GPU whose own FP8 is e4m3fnuz.
template <typename Wave>
class ImageRow {
 public:
  struct Raw {
    // As many as the format has. With 4 bits, the low nibbles of word t's bytes have the values 2t,
    // 2t + 8, 2t + 1 and 2t + 9.
    TileRunBits bits;
    float scale, zero;
  };

  // `place` counts through all panels. A row past the last is zeros.
  EXPERTD_DEVICE ImageRow(const ImageWeights& weights, int image, int place)
      : weights_(weights), image_(image), panel_(place / kPanelRows), place_(place % kPanelRows) {}

  EXPERTD_DEVICE Raw Load(int depth) const {
    Raw raw = {};
    if (panel_ >= weights_.panels || depth >= weights_.columns) return raw;
    const char* const step =
        weights_.Panel(image_, panel_) + int64_t{depth / kStepColumns} * StepBytes(weights_.layout);
    const int run = depth % kStepColumns / kTileRun, row = QuadRow(place_ / 4, place_ % 4);
    switch (weights_.layout) {
      case StepLayout::kSwizzled:
        Take(step + SwizzledOffset(row, 2 * run), raw.bits.values);
        Take(step + SwizzledOffset(row, 2 * run + 1), raw.bits.values + 4);
        return raw;
      case StepLayout::kPieces:
        Take(step + PieceOffset(row, run), raw.bits.values);
        break;
      case StepLayout::kNibbles:
#pragma unroll
        for (int t = 0; t < 4; ++t) {
          const char* const unit =
              step + UnitOffset(weights_.layout, run / 2, 0, place_ / 4 * 4 + t);
          raw.bits.values[t] = reinterpret_cast<const uint32_t*>(unit)[place_ % 4] >> run % 2 * 4;
        }
        break;
    }
    const char* const record = weights_.Record(image_, panel_, depth / (kStepColumns / 2));
    raw.scale = Scale(record, run % 2);
    raw.zero = weights_.zero_points ? record[2 * kPanelRows + place_] : weights_.default_zero;
    return raw;
  }

  EXPERTD_DEVICE TileRunBits Decode(const Raw& raw) const {
    const auto scaled = [&](auto value) {
      return NarrowRun<Wave>(weights_.dtype, [&](int i) { return value(i) * raw.scale; });
    };
    const auto byte = [&](int i) { return raw.bits.values[i % 8 / 2] >> (i / 8 * 16 + i % 2 * 8); };
    const auto nibble = [&](int i) {
      return raw.bits.values[i % 8 / 2] >> (i % 2 * 16 + i / 8 * 8) & 15;
    };
    switch (weights_.values) {
      case ValueEncoding::kActivation:
        break;
      case ValueEncoding::kE4m3:
        return scaled([&](int i) { return Fp8ToFloat(byte(i), EXPERTD_F8_E4M3FN); });
      case ValueEncoding::kInt8:
        return scaled([&](int i) { return static_cast<float>(static_cast<int8_t>(byte(i))); });
      case ValueEncoding::kE2m1:
        return scaled([&](int i) { return E2m1(nibble(i)); });
      case ValueEncoding::kUint4:
        return scaled([&](int i) { return nibble(i) - raw.zero; });
    }
    return raw.bits;
  }

 private:
  EXPERTD_DEVICE static void Take(const char* from, uint32_t* to) {
    const Words<4> words = *reinterpret_cast<const Words<4>*>(from);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = words.values[i];
  }

  EXPERTD_DEVICE float Scale(const char* record, int run) const {
    const auto* const bytes = reinterpret_cast<const uint8_t*>(record);
    const auto* const floats = reinterpret_cast<const float*>(record);
    switch (weights_.scale_encoding) {
      case ScaleEncoding::kNone:
        break;
      case ScaleEncoding::kActivation:
        return Widen<Wave>(reinterpret_cast<const uint16_t*>(record)[place_], weights_.dtype);
      case ScaleEncoding::kF32:
        return floats[weights_.record_bytes == kMaxRecordBytes ? place_ : place_ % 4];
      case ScaleEncoding::kE4m3:  // The values under a scale of zero are zeros.
        return FloatOfBits((bytes[place_ / 4 * 8 + 4 * run + place_ % 4] + ((127 - kE5m3Bias) << 3))
                           << 20) *
               (floats[kNvfp4GlobalsAt / 4 + place_ % 2] / kNvfp4Shrink);
      case ScaleEncoding::kE8m0:
        return FloatOfBits(bytes[place_] == 0 ? 1 << 22 : uint32_t{bytes[place_]} << 23);
    }
    return 1;
  }

  EXPERTD_DEVICE static float E2m1(uint32_t nibble) {
    constexpr uint32_t kDoubled = 0xc8643210;  // Twice each size, in four bits.
    return (kDoubled >> (nibble % 8 * 4) & 15) * (nibble < 8 ? 0.5f : -0.5f);
  }

  const ImageWeights weights_;
  int image_, panel_, place_;
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_IMAGE_ROW_H_
