// The product of tile.h without matrix instructions. A thread owns four rows by four columns,
// each 16 apart, so a tile with few rows costs a quarter of a full one.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_TILE_FMA_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_TILE_FMA_H_

#include <cstdint>

#include "kernels/gpu/portable/base/tile.h"

namespace expertd::portable {

class FmaProduct {
 public:
  using Tiles = PlainTiles;

  template <typename Wave>
  EXPERTD_DEVICE explicit FmaProduct(const Wave& wave)
      : row_(wave.thread() / kApart), column_(wave.thread() % kApart) {}

  template <typename Wave>
  EXPERTD_DEVICE void Add(const Wave& /*wave*/, const Tiles& tiles, int rows, ExpertdDType dtype) {
    if (dtype == EXPERTD_BF16) {
      AddAs<Wave, EXPERTD_BF16>(tiles, rows);
    } else {
      AddAs<Wave, EXPERTD_F16>(tiles, rows);
    }
  }

  template <typename Wave>
  EXPERTD_DEVICE void Store(const Wave& /*wave*/, TileSums& sums) const {
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      sums.values[row_ + i / kOwn * kApart][column_ + i % kOwn * kApart] = sums_[i];
    }
  }

 private:
  static constexpr int kOwn = 4, kApart = kTileSide / kOwn;

  struct Pair {
    float low, high;
  };

  template <typename Wave, ExpertdDType kDType>
  EXPERTD_DEVICE static Pair Split(uint32_t word) {
    return {Widen<Wave>(word, kDType), Widen<Wave>(word >> 16, kDType)};
  }

  template <typename Wave, ExpertdDType kDType>
  EXPERTD_DEVICE void AddAs(const Tiles& tiles, int rows) {
#pragma unroll 2
    for (int word = 0; word < kTileStep / 2; ++word) {
      Pair columns[kOwn];
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        columns[j] = Split<Wave, kDType>(tiles.columns[column_ + j * kApart][word]);
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (i * kApart >= rows) continue;
        const Pair row = Split<Wave, kDType>(tiles.rows[row_ + i * kApart][word]);
#pragma unroll
        for (int j = 0; j < kOwn; ++j) {
          float& sum = sums_[i * kOwn + j];
          sum = sum + row.low * columns[j].low + row.high * columns[j].high;
        }
      }
    }
  }

  int row_, column_;
  float sums_[kOwn * kOwn] = {};
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_TILE_FMA_H_
