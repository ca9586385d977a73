// Expert weights kept row by row in their own format, and a row of them as a source of tile.h.
//
// A matrix has a *record*: its values, in rows padded with zeros to whole runs, then its
// scales, zero points, bias and global scale, each dense and as kernels/abi/base/experts.h
// describes them.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_ROW_WEIGHTS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_ROW_WEIGHTS_H_

#include <cstdint>

#include "kernels/abi/base/fp8.h"
#include "kernels/abi/base/weight_formats.h"
#include "kernels/gpu/portable/base/tile.h"

namespace expertd::portable {

// Every expert's down matrix, or its gate and up.
struct RowWeights {
  char* records;  // [experts, matrices, record_bytes]
  int64_t record_bytes;
  int64_t scales_at, zeros_at, bias_at, global_scale_at;  // In a record; 0 if there are none.
  int32_t matrices;                                       // 2 with a gate, which comes first.
  int32_t rows, columns;
  int32_t run_bytes, runs;  // Of a row.
  int32_t group_rows, group_columns, groups;
  ValueEncoding values;
  ScaleEncoding scales;
  int32_t default_zero;
  ExpertdDType dtype;

  // Of a token's results, padded to 16 bytes.
  EXPERTD_HOST_DEVICE int32_t outputs() const { return RoundUp(rows, 8); }

  EXPERTD_HOST_DEVICE char* Record(int64_t expert, int matrix) const {
    return records + (expert * matrices + matrix) * record_bytes;
  }

  EXPERTD_DEVICE float Bias(int expert, int matrix, int row) const {
    return bias_at == 0 ? 0 : reinterpret_cast<const float*>(Record(expert, matrix) + bias_at)[row];
  }
};

// Quantised values are scaled in f32 and rounded once to the activations' dtype. FP8 is decoded
// in software, so e4m3fn weights serve as they are on a GPU whose own FP8 is e4m3fnuz.
template <typename Wave>
class WeightRow {
 public:
  struct Raw {
    TileRunBits bits;  // As many as the format has.
    float scale, zero;
  };

  // A row past the last is zeros.
  EXPERTD_DEVICE WeightRow(const RowWeights& weights, int expert, int matrix, int row)
      : weights_(weights), record_(weights.Record(expert, matrix)), row_(row) {}

  EXPERTD_DEVICE Raw Load(int depth) const {
    Raw raw = {};
    if (row_ >= weights_.rows || depth >= weights_.columns) return raw;
    const char* const run =
        record_ + (int64_t{row_} * weights_.runs + depth / kTileRun) * weights_.run_bytes;
    switch (weights_.values) {
      case ValueEncoding::kActivation:
        Take<8>(run, raw.bits);
        return raw;
      case ValueEncoding::kE4m3:
      case ValueEncoding::kInt8:
        Take<4>(run, raw.bits);
        break;
      case ValueEncoding::kE2m1:
      case ValueEncoding::kUint4:
        Take<2>(run, raw.bits);
        break;
    }
    const int64_t group =
        int64_t{row_ / weights_.group_rows} * weights_.groups + depth / weights_.group_columns;
    raw.scale = Scale(group);
    if (weights_.global_scale_at != 0) {
      raw.scale *= *reinterpret_cast<const float*>(record_ + weights_.global_scale_at);
    }
    raw.zero = weights_.zeros_at == 0 ? weights_.default_zero : record_[weights_.zeros_at + group];
    return raw;
  }

  EXPERTD_DEVICE TileRunBits Decode(const Raw& raw) const {
    const auto scaled = [&](auto value) {
      return NarrowRun<Wave>(weights_.dtype, [&](int i) { return value(i) * raw.scale; });
    };
    const auto byte = [&](int i) { return raw.bits.values[i / 4] >> (i % 4 * 8); };
    const auto nibble = [&](int i) { return raw.bits.values[i / 8] >> (i % 8 * 4) & 15; };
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
  template <int kWords>
  EXPERTD_DEVICE static void Take(const char* run, TileRunBits& bits) {
    const Words<kWords> words = *reinterpret_cast<const Words<kWords>*>(run);
#pragma unroll
    for (int i = 0; i < kWords; ++i) bits.values[i] = words.values[i];
  }

  EXPERTD_DEVICE float Scale(int64_t group) const {
    const char* const scales = record_ + weights_.scales_at;
    switch (weights_.scales) {
      case ScaleEncoding::kNone:
        break;
      case ScaleEncoding::kActivation:
        return Widen<Wave>(reinterpret_cast<const uint16_t*>(scales)[group], weights_.dtype);
      case ScaleEncoding::kF32:
        return reinterpret_cast<const float*>(scales)[group];
      case ScaleEncoding::kE4m3:
        return Fp8ToFloat(static_cast<uint8_t>(scales[group]), EXPERTD_F8_E4M3FN);
      case ScaleEncoding::kE8m0:
        const uint32_t exponent = static_cast<uint8_t>(scales[group]);
        return FloatOfBits(exponent == 0 ? 1 << 22 : exponent << 23);
    }
    return 1;
  }

  EXPERTD_DEVICE static float E2m1(uint32_t nibble) {
    constexpr uint32_t kDoubled = 0xc8643210;  // Twice each size, in four bits.
    return (kDoubled >> (nibble % 8 * 4) & 15) * (nibble < 8 ? 0.5f : -0.5f);
  }

  const RowWeights weights_;
  const char* record_;
  int row_;
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_ROW_WEIGHTS_H_
