// One block's product of two matrices of 16-bit values: sums[m][n] = rows[m] . columns[n],
// for 64 of each and any depth.
//
// The depth goes by in steps of 64. In a step each thread decodes one *run* of 16 values of
// each operand into local memory, and its next loads are in flight during the arithmetic.
// So only the arithmetic differs between GPUs. It is a *product*:
//
//   struct Product {
//     struct Tiles {   // A step's operands, in local memory and in the product's own layout.
//       void PutRow(int row, int run, const TileRunBits& values);
//       void PutColumn(int column, int run, const TileRunBits& values);
//     };
//     explicit Product(const Wave& wave);   // The sums start at zero.
//     // All threads call these. Rows from `rows` on may be left out.
//     void Add(const Wave& wave, const Tiles& tiles, int rows, ExpertdDType dtype);
//     void Store(const Wave& wave, TileSums& sums) const;
//   };
//
// A *source* is a thread's own row or column of an operand:
//
//   Raw Load(int depth) const;               // The run from there on; zeros past the end.
//   TileRunBits Decode(const Raw& raw) const;

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_TILE_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_TILE_H_

#include <cstdint>

#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/base/words.h"

namespace expertd::portable {

inline constexpr int kTileSide = 64;
inline constexpr int kTileRun = 16;
inline constexpr int kStepRuns = 4;
inline constexpr int kTileStep = kStepRuns * kTileRun;
inline constexpr int kTileThreads = kTileSide * kStepRuns;

using TileRunBits = Words<kTileRun / 2>;

// Pitches in local memory are padded by 16 bytes, to spread rows over its banks.
struct alignas(16) TileSums {
  static constexpr int kPitch = kTileSide + 4;
  float values[kTileSide][kPitch];
};

// Tiles with each row and each column contiguous.
struct alignas(16) PlainTiles {
  static constexpr int kPitch = kTileStep / 2 + 4;
  using Line = uint32_t[kPitch];

  template <int kWords>
  EXPERTD_DEVICE static Words<kWords> Get(const Line& line, int word) {
    return *reinterpret_cast<const Words<kWords>*>(line + word);
  }
  EXPERTD_DEVICE void PutRow(int row, int run, const TileRunBits& values) {
    reinterpret_cast<TileRunBits*>(rows[row])[run] = values;
  }
  EXPERTD_DEVICE void PutColumn(int column, int run, const TileRunBits& values) {
    reinterpret_cast<TileRunBits*>(columns[column])[run] = values;
  }

  Line rows[kTileSide];
  Line columns[kTileSide];
};

template <typename Product>
union TileLocal {
  typename Product::Tiles tiles;
  TileSums sums;
};

// The row and the column that a thread is the source of.
template <typename Wave>
EXPERTD_DEVICE int TileLine(const Wave& wave) {
  return wave.thread() / kStepRuns;
}

// Rounds value(0) to value(15) to `dtype`.
template <typename Wave, typename Value>
EXPERTD_DEVICE TileRunBits NarrowRun(ExpertdDType dtype, const Value& value) {
  TileRunBits bits;
#pragma unroll
  for (int i = 0; i < kTileRun / 2; ++i) {
    bits.values[i] =
        Narrow<Wave>(value(2 * i), dtype) | uint32_t{Narrow<Wave>(value(2 * i + 1), dtype)} << 16;
  }
  return bits;
}

// The first `count` elements of a run, which may be none or more than it has, and then zeros.
template <typename Element>
EXPERTD_DEVICE auto LoadUpTo(const Element* from, int count) {
  constexpr int kInWord = 4 / sizeof(Element);
  if (count >= kTileRun) return LoadWords<kTileRun / kInWord>(from);
  Words<kTileRun / kInWord> words = {};
  // From the last on, each is shifted in: this loop stays rolled, and indexes no register.
#pragma nounroll
  for (int i = count - 1; i >= 0; --i) {
    uint64_t carry = from[i];
#pragma unroll
    for (uint32_t& word : words.values) {
      carry |= uint64_t{word} << (32 / kInWord);
      word = carry;
      carry >>= 32;
    }
  }
  return words;
}

// Leaves the first `rows` rows of the sums in `local`, for every thread to read.
template <typename Product, typename Wave, typename Row, typename Column>
EXPERTD_DEVICE void MultiplyTile(const Wave& wave, TileLocal<Product>& local, const Row& row,
                                 const Column& column, int rows, int depth, ExpertdDType dtype) {
  const int line = TileLine(wave), run = wave.thread() % kStepRuns;
  Product product(wave);
  auto raw_row = row.Load(run * kTileRun);
  auto raw_column = column.Load(run * kTileRun);
  for (int done = 0; done < depth; done += kTileStep) {
    wave.Barrier();
    local.tiles.PutRow(line, run, row.Decode(raw_row));
    local.tiles.PutColumn(line, run, column.Decode(raw_column));
    wave.Barrier();
    raw_row = row.Load(done + kTileStep + run * kTileRun);
    raw_column = column.Load(done + kTileStep + run * kTileRun);
    product.Add(wave, local.tiles, rows, dtype);
  }
  wave.Barrier();
  product.Store(wave, local.sums);
  wave.Barrier();
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_TILE_H_
