// Many rows times the panels of 4-bit weights of integer_panels.h, by dot products of 16-bit words.
//
// A slice is decoded once into signed words, and a row's two terms are joined into one. That takes
// as many multiplications as bytes do, but leaves no sums to join and no zero point to take out,
// which matters most where groups are short. The integers are exact either way, so the bits are the
// same.
//
// An instruction set's `Dots` supplies AddWords(sum, weights, x): each lane's two signed 16-bit
// weights times the two of x.

#ifndef EXPERTD_KERNELS_CPU_SIMD_MOE_WORD_PANELS_H_
#define EXPERTD_KERNELS_CPU_SIMD_MOE_WORD_PANELS_H_

#include "kernels/cpu/simd/moe/quantised_panels.h"
#include "kernels/cpu/simd/moe/row_terms.h"

namespace expertd::cpu {
namespace {

// Of each four inputs, a lane of weights has the even ones and the next lane the odd ones.
constexpr int InputOfWord(int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * 2; }

// Replaces the high and low terms of each of a row's chunks with its words.
template <typename Terms>
void JoinTerms(float* row, int64_t depth) {
  constexpr int kInputs = sizeof(Terms::high);
  for (Terms& terms : std::span(reinterpret_cast<Terms*>(row), depth / kInputs)) {
    int16_t words[kInputs];
#pragma GCC unroll 64
    for (int i = 0; i < kInputs; ++i)
      words[i] = terms.high[InputOfWord(i)] * (1 << kTermBits) + terms.low[InputOfWord(i)];
    std::memcpy(static_cast<void*>(&terms), words, sizeof words);
  }
}

// GCC 14 cannot compile this table as a local variable of the class.
template <typename Blocks>
constexpr std::array kWordTiles = {
    Blocks::template MultiplyTile<1>, Blocks::template MultiplyTile<2>,
    Blocks::template MultiplyTile<3>, Blocks::template MultiplyTile<4>,
    Blocks::template MultiplyTile<5>, Blocks::template MultiplyTile<6>};

// Decoded blocks, which all formats with the same chunks share.
template <typename Dots, typename Terms>
struct WordBlocks {
  static constexpr ExpertdDType kOperand = EXPERTD_F32;
  static constexpr BlockLayout kBlock = {.scale_bytes = 4, .word_inputs = 2, .word_bytes = 4};
  static constexpr int kChunk = sizeof(Terms::high), kGroups = Terms::kGroupCount;
  static constexpr int kGroup = kChunk / kGroups;

  [[gnu::always_inline]] static void AddScaled(I32 dots, float by, F32 scales, F32& sum) {
    sum = Fma(IntToF32(U32(dots)) * by, scales, sum);
  }

  // Each group's words follow its scales, unless it is the only group.
  [[gnu::noinline]] static void AddExtraTerm(const Terms& terms, const PanelRow* scales,
                                             const PanelRow* words, PanelRow& sums) {
    for (int g = 0; g < kGroups; ++g, scales = words++) {
      I32 dots[kPanelVectors] = {};
      for (int i = g * kGroup; i < (g + 1) * kGroup; i += 2, ++words) {
        const int16_t pair[] = {terms.extra[InputOfWord(i)], terms.extra[InputOfWord(i + 1)]};
        for (int v = 0; v < kPanelVectors; ++v)
          dots[v] = Dots::AddWords(dots[v], I32((*words)[v]), SplatInt(LoadBits<int32_t>(pair)));
      }
      for (int v = 0; v < kPanelVectors; ++v)
        AddScaled(dots[v], terms.fine.scale, (*scales)[v], sums[v]);
    }
  }

  template <int kRows>
  [[gnu::always_inline]] static void AddGroup(const void* const* rows, int64_t chunk, int group,
                                              const PanelRow& scales, const PanelRow* words,
                                              BlockSlice& slice, PanelRow* sums) {
    const auto terms = [&](int r) { return static_cast<const Terms*>(rows[r]) + chunk; };
    I32 dots[kRows][kPanelVectors] = {};
#pragma GCC unroll 16
    for (int i = 0; i < kGroup / 2; ++i) {
      if (i % 8 == 0) Prefetch<64>(slice.prefetch, slice.prefetch_stride);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        const char* const pair =
            reinterpret_cast<const char*>(terms(r)) + 2 * group * kGroup + 4 * i;
        const I32 x = SplatInt(LoadBits<int32_t>(pair));
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v)
          dots[r][v] = Dots::AddWords(dots[r][v], I32(words[i][v]), x);
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const float by = terms(r)->coarse.scale;
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) AddScaled(dots[r][v], by, scales[v], sums[r][v]);
    }
    // Or else GCC carries the sums to the next group in registers that it must spill.
    asm("" ::: "memory");
  }

  template <int kRows>
  static void MultiplyTile(BlockSlice& slice, const void* const* given_rows, PanelRow* sums) {
    BlockSlice given = slice;
    const void* rows[kRows];
    std::copy_n(given_rows, kRows, rows);
    const auto* words = reinterpret_cast<const PanelRow*>(given.blocks);
    for (uint64_t input = given.inputs.begin; input < static_cast<uint64_t>(given.inputs.end);) {
      const uint64_t end = std::min<uint64_t>(given.inputs.end, input + given.block_depth);
      const PanelRow* const scales = words++;
      do {
#pragma GCC unroll 1
        for (int g = 0; g < kGroups; ++g) {
          const int offset = g * (kGroup / 2 + 1);
          AddGroup<kRows>(rows, input / kChunk, g, scales[offset], words + offset, given, sums);
        }
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
          const Terms& terms = static_cast<const Terms*>(rows[r])[input / kChunk];
          if (terms.has_extra()) [[unlikely]]
            AddExtraTerm(terms, scales, words, sums[r]);
        }
        words += kChunk / 2 + kGroups - 1;
        input += kChunk;
      } while (input < end);
    }
    slice.prefetch = given.prefetch;
  }

  static void MultiplyByTiles(const PanelProduct& product, int64_t panel, BlockSlice slice,
                              int64_t prefetch_bytes, PanelRow* sums) {
    const int64_t tiles = CeilDiv(product.rows.size(), kWordTiles<WordBlocks>.size());
    slice.prefetch_stride = CeilDiv(prefetch_bytes, tiles * slice.inputs.size() / 16);
    MultiplySlice<kOperand>(product, panel, kWordTiles<WordBlocks>, slice, sums);
  }
};

// Rewrites a slice of a DotCodec's blocks as WordBlocks.
template <typename Codec>
void DecodeWords(BlockSlice slice, F32* to) {
  using Words = int16_t __attribute__((vector_size(sizeof(F32))));
  const char* from = slice.blocks;
  for (int64_t input = slice.inputs.begin; input < slice.inputs.end;) {
    const int64_t end = std::min(slice.inputs.end, input + slice.block_depth);
    Words zeros[kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) {
      *to++ = Codec::Scales(from, v, slice.dtype);
      const F32 zero = Codec::kHasZeros ? Codec::Zeros(from, v) : Splat(Codec::kZero);
      zeros[v] = Words(RoundSmall(zero) * 0x10001);
    }
    from += Codec::kHeaderBytes;
    for (; input < end; input += Codec::kWordInputs, from += sizeof(PanelRow)) {
#pragma GCC unroll 2
      for (int i = 0; i < Codec::kWordInputs; i += 4, to += 2 * kPanelVectors) {
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words bytes = Words(Codec::Weights(from, v, i));
          to[v] = F32((bytes & 0xff) - zeros[v]);
          to[kPanelVectors + v] = F32((bytes >> 8) - zeros[v]);
        }
      }
    }
  }
}

template <typename Codec>
void MultiplyWordPanels(const PanelProduct& product) {
  using Blocks = WordBlocks<typename Codec::Dots, typename Codec::Terms>;
  MultiplyThroughBuffer<Codec, Blocks, DecodeWords<Codec>>(product, Blocks::MultiplyByTiles);
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_MOE_WORD_PANELS_H_
