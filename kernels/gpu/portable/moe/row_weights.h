// Expert weights kept row by row in their own format, and a row of them as a source of tile.h.
//
// A matrix has a *record*: its values, in rows padded with zeros to whole runs, then its
// scales, zero points and bias, each dense and as kernels/abi/experts.h describes them.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_ROW_WEIGHTS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_ROW_WEIGHTS_H_

#include <cstdint>

#include "kernels/abi/experts.h"
#include "kernels/abi/fp8.h"
#include "kernels/gpu/portable/tile.h"

namespace expertd::portable {

// Every expert's down matrix, or its gate and up.
struct RowWeights {
  char* records;  // [experts, matrices, record_bytes]
  int64_t record_bytes;
  int64_t scales_at, zeros_at, bias_at;  // In a record; 0 if there are none.
  int32_t matrices;                      // 2 with a gate, which comes first.
  int32_t rows, columns;
  int32_t run_bytes, runs;  // Of a row.
  int32_t group_rows, group_columns, groups;
  ExpertdWeightFormat format;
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
    if (weights_.format == EXPERTD_WEIGHTS_PLAIN) {
      Take<8>(run, raw.bits);
      return raw;
    }
    const int64_t group =
        int64_t{row_ / weights_.group_rows} * weights_.groups + depth / weights_.group_columns;
    const char* const scales = record_ + weights_.scales_at;
    if (weights_.format == EXPERTD_WEIGHTS_FP8) {
      Take<4>(run, raw.bits);
      raw.scale = reinterpret_cast<const float*>(scales)[group];
      return raw;
    }
    Take<2>(run, raw.bits);
    if (weights_.format == EXPERTD_WEIGHTS_MXFP4) {
      const uint32_t exponent = static_cast<uint8_t>(scales[group]);
      raw.scale = FloatOfBits(exponent == 0 ? 1 << 22 : exponent << 23);
    } else {
      raw.scale = Widen<Wave>(reinterpret_cast<const uint16_t*>(scales)[group], weights_.dtype);
      raw.zero = weights_.zeros_at == 0 ? 8 : record_[weights_.zeros_at + group];
    }
    return raw;
  }

  EXPERTD_DEVICE TileRunBits Decode(const Raw& raw) const {
    if (weights_.format == EXPERTD_WEIGHTS_PLAIN) return raw.bits;
    float values[kTileRun];
    if (weights_.format == EXPERTD_WEIGHTS_FP8) {
#pragma unroll
      for (int i = 0; i < kTileRun; ++i) {
        values[i] = Fp8ToFloat(raw.bits.values[i / 4] >> (i % 4 * 8), EXPERTD_F8_E4M3FN);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kTileRun; ++i) {
        const uint32_t nibble = raw.bits.values[i / 8] >> (i % 8 * 4) & 15;
        values[i] = weights_.format == EXPERTD_WEIGHTS_MXFP4 ? E2m1(nibble) : nibble - raw.zero;
      }
    }
    return NarrowRun<Wave>(weights_.dtype, [&](int i) { return values[i] * raw.scale; });
  }

 private:
  template <int kWords>
  EXPERTD_DEVICE static void Take(const char* run, TileRunBits& bits) {
    const Words<kWords> words = *reinterpret_cast<const Words<kWords>*>(run);
#pragma unroll
    for (int i = 0; i < kWords; ++i) bits.values[i] = words.values[i];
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
