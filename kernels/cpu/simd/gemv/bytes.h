// GEMV on images of 8-bit weights, in f32.
//
// The members of some quads are transposed, so that a lane has four columns of one place. Those
// are widened by way of f16, which leaves each place two lanes, in one of two vectors. The two
// lanes are added, and scaled, after each half of a step.

#ifndef EXPERTD_KERNELS_CPU_SIMD_GEMV_BYTES_H_
#define EXPERTD_KERNELS_CPU_SIMD_GEMV_BYTES_H_

#include "kernels/cpu/simd/gemv/steps.h"
#include "kernels/cpu/simd/moe/codecs.h"

namespace expertd::cpu {
namespace {

// Turn the low or the high byte of every 16 bits into an f16, which is kZero too large.

struct Fp8Bytes {
  static constexpr float kZero = 0;

  // As in F32Decoder.
  static U32 High(U32 v) {
    using Words = int16_t __attribute__((vector_size(sizeof v)));
    return U32(Words(v) >> 1) & 0xbf80bf80;
  }
  static U32 Low(U32 v) { return High(v << 8); }
};

struct Int8Bytes {
  static constexpr float kZero = 1024 + 128;

  static U32 Low(U32 v) { return (v & 0x00ff00ff) ^ 0x64806480; }
  static U32 High(U32 v) { return Low(v >> 8); }
};

// Word t of a piece has columns 2t and 2t + 8 in its low bytes, and the next ones in its high.
constexpr int ColumnOfByte(int i) { return i / 16 * 16 + i % 16 / 2 + i % 2 * 8; }

template <int... kLane>
[[gnu::always_inline]] inline F32 AddPairs(F32 a, F32 b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, 2 * kLane...) +
         __builtin_shufflevector(a, b, 2 * kLane + 1 ...);
}

// Adds 16 columns of kLanes places to the tile. `quads` is where their first members lie.
template <typename Bytes, int kRows>
[[gnu::always_inline]] inline void AddPiece(const char* quads, const float* const* rows,
                                            int64_t input, F32 (&tile)[kRows][2][2]) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(F32))));
  F32 words[4];
#pragma GCC unroll 4
  for (int m = 0; m < 4; ++m) words[m] = LoadBits<F32>(quads + PieceOffset(QuadRow(0, m), 0));
  TransposeUnits(words);
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const U32 halves = i % 2 == 0 ? Bytes::Low(U32(words[i / 2])) : Bytes::High(U32(words[i / 2]));
    const F32 weights[] = {WidenHalf<0>(halves, Lanes()) - Bytes::kZero,
                           WidenHalf<1>(halves, Lanes()) - Bytes::kZero};
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const F32 x = F32(Pairs{} + LoadBits<uint64_t>(rows[r] + input + 2 * i));
      for (int v = 0; v < 2; ++v) tile[r][i % 2][v] = Fma(weights[v], x, tile[r][i % 2][v]);
    }
  }
}

// `Header` is a codec of codecs.h, which reads the scales.
template <typename Bytes, typename Header>
void MultiplyByteSteps(const GemvProduct& product, Range steps, ImageSums* sums) {
  std::memset(sums, 0, product.rows.size() * sizeof *sums);
  for (int64_t half = 2 * steps.begin; half < 2 * steps.end; ++half) {
    const HalfStep at(product, half);
    // If all quads share one entry, it is repeated to fill a vector.
    const bool shared = product.matrix.record_bytes == sizeof(Unit);
    const auto repeated = GatherUnits([&](int /*quad*/) { return at.record; });
    for (int v = 0; v < kPlaceVectors; ++v) {
      PrefetchBytes<kHalfColumns * kLanes>(at.ahead + v * kHalfColumns * kLanes);
      const F32 scales =
          shared ? Header::Scales(reinterpret_cast<const char*>(&repeated), 0, product.dtype)
                 : Header::Scales(at.record, v, product.dtype);
      const char* const quads = at.weights + PieceOffset(QuadRow(v * kLanes / 4, 0), 0);
      ForEachTile<kPanelVectors>(product.rows.size(), [&]<int kRows>(int first) {
        F32 tile[kRows][2][2] = {};
        for (int piece = 0; piece < 2; ++piece) {
          AddPiece<Bytes>(quads + PieceOffset(0, piece), &product.rows[first],
                          half * kHalfColumns + 16 * piece, tile);
        }
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const F32 sum =
              AddPairs(tile[r][0][0] + tile[r][1][0], tile[r][0][1] + tile[r][1][1], Lanes());
          float* const row = sums[first + r];
          Store(Fma(sum, scales, Load(row, EXPERTD_F32, v * kLanes)), row, EXPERTD_F32, v * kLanes);
        }
      });
    }
  }
}

template <typename Bytes, typename Header>
constexpr GemvKernel kByteGemv = {ReorderInputs<ColumnOfByte>, MultiplyByteSteps<Bytes, Header>};

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_GEMV_BYTES_H_
