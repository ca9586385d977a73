// The product of kernels/gpu/portable/base/tile.h on AMD's 16 x 16 x 16 matrix instructions. A wave
// owns 16 columns, and as many rows as its share of the block. This file names nothing of HIP, so
// that tests can run it on a model of each instruction.
//
// In both, lane l supplies row l % 16 of one operand and column l % 16 of the other, and
// receives sums of that column.

#ifndef EXPERTD_KERNELS_GPU_HIP_MATRIX_PRODUCT_H_
#define EXPERTD_KERNELS_GPU_HIP_MATRIX_PRODUCT_H_

#include "kernels/gpu/portable/base/tile.h"

namespace expertd::hip {

// CDNA. Each quarter of the wave has four of the depths, and four adjacent rows of the sums.
struct MfmaLayout {
  static constexpr char kName[] = "mfma";
  static constexpr int kWidth = 64;
  using Operand = portable::Words<2>;
  using Sums = portable::Pack<float, 4>;

  EXPERTD_DEVICE static int FirstWord(int lane) { return lane / 16 * 2; }
  EXPERTD_DEVICE static int RowOfSum(int lane, int i) { return lane / 16 * 4 + i; }
};

// RDNA 3. Both halves of the wave have all depths, and every other row of the sums.
struct WmmaLayout {
  static constexpr char kName[] = "wmma";
  static constexpr int kWidth = 32;
  using Operand = portable::Words<8>;
  using Sums = portable::Pack<float, 8>;

  EXPERTD_DEVICE static int FirstWord(int /*lane*/) { return 0; }
  EXPERTD_DEVICE static int RowOfSum(int lane, int i) { return 2 * i + lane / 16; }
};

// `Unit` is a layout, with
//
//   static Sums MultiplyAdd(const Wave&, ExpertdDType, Operand row, Operand column, Sums sums);
template <typename Unit>
class MatrixProduct {
 public:
  using Tiles = portable::PlainTiles;

  template <typename Wave>
  EXPERTD_DEVICE explicit MatrixProduct(const Wave& wave)
      : row_(portable::WaveInBlock(wave) / kAcross * kSide),
        column_(portable::WaveInBlock(wave) % kAcross * kSide + wave.lane() % kSide) {}

  template <typename Wave>
  EXPERTD_DEVICE void Add(const Wave& wave, const Tiles& tiles, int rows, ExpertdDType dtype) {
    if (dtype == EXPERTD_BF16) {
      AddAs<EXPERTD_BF16>(wave, tiles, rows);
    } else {
      AddAs<EXPERTD_F16>(wave, tiles, rows);
    }
  }

  template <typename Wave>
  EXPERTD_DEVICE void Store(const Wave& wave, portable::TileSums& sums) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < kSide * kSide / Unit::kWidth; ++i) {
        sums.values[band * kBandRows + row_ + Unit::RowOfSum(wave.lane(), i)][column_] =
            sums_[band].values[i];
      }
    }
  }

 private:
  static constexpr int kSide = 16, kAcross = portable::kTileSide / kSide;
  // A band is the rows that the block's waves cover with one instruction each.
  static constexpr int kBandRows = portable::kTileThreads / Unit::kWidth / kAcross * kSide;
  static constexpr int kBands = portable::kTileSide / kBandRows;
  static constexpr int kWords = sizeof(typename Unit::Operand) / 4;

  template <ExpertdDType kDType, typename Wave>
  EXPERTD_DEVICE void AddAs(const Wave& wave, const Tiles& tiles, int rows) {
    for (int run = 0; run < portable::kStepRuns; ++run) {
      const int word = run * kSide / 2 + Unit::FirstWord(wave.lane());
      const auto column = Tiles::Get<kWords>(tiles.columns[column_], word);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (band * kBandRows >= rows) continue;
        const int row = band * kBandRows + row_ + wave.lane() % kSide;
        sums_[band] = Unit::MultiplyAdd(wave, kDType, Tiles::Get<kWords>(tiles.rows[row], word),
                                        column, sums_[band]);
      }
    }
  }

  int row_, column_;
  typename Unit::Sums sums_[kBands] = {};
};

}  // namespace expertd::hip

#endif  // EXPERTD_KERNELS_GPU_HIP_MATRIX_PRODUCT_H_
