// bf16 panels in three quarters of their size, without loss.
//
// A weight's high byte is its sign and all but the last bit of its exponent, so eight values
// of it, with either sign, span a factor of 65,536: nearly all of a trained matrix. A panel's
// header lists its eight commonest. A step whose 128 weights all have one of them is stored
// as their low bytes and 4-bit codes; any other stays as it is, and the header marks it.
//
// The first tile of a slice restores the weights in registers, in the shadow of its products,
// and leaves a copy in cache for any others. The arithmetic is exactly that of panels.h.

#ifndef EXPERTD_KERNELS_CPU_SIMD_MOE_COMPACT_PANELS_H_
#define EXPERTD_KERNELS_CPU_SIMD_MOE_COMPACT_PANELS_H_

#include "kernels/cpu/simd/base/bf16_pairs.h"
#include "kernels/cpu/simd/moe/panels.h"

namespace expertd::cpu {
namespace {

inline constexpr int kWholeStepBytes = kStepBytes<DottedBf16>;
inline constexpr int kCompactStepBytes = kWholeStepBytes / 4 * 3;
inline constexpr int kHighBytes = 16;

// The high byte of each code, and then a bit for each step, which is set if it is whole.
constexpr int64_t CompactHeaderBytes(int64_t depth) {
  return RoundUp(kHighBytes + CeilDiv(depth / 2, 8), 64);
}

inline bool IsWhole(const char* header, uint64_t step) {
  return LoadBits<uint64_t>(header + kHighBytes + step / 64 * 8) >> step % 64 & 1;
}

class HighBytes {
 public:
  explicit HighBytes(const char* header)
      : table_(_mm512_maskz_broadcast_i32x4(kAll, _mm_loadu_epi8(header))) {}

  // Reads the lowest 4 bits of each byte.
  __m512i operator[](U32 codes) const {
    return _mm512_maskz_permutexvar_epi8(~0ULL, __m512i(codes), table_);
  }

 private:
  __m512i table_;
};

// Fills the header's high bytes from a sample of the weights, and `codes` with the inverse.
inline void ChooseHighBytes(std::span<const uint16_t> weights, char* header, uint8_t* codes) {
  constexpr size_t kStride = 61;  // A prime, so that every column is sampled.
  int counts[128] = {};
  for (size_t i = 0; i < weights.size(); i += kStride) ++counts[weights[i] >> 8 & 127];
  // The rarest are mostly missing from the sample, and lie just below those that are in it.
  for (int high = 126; high >= 0; --high) {
    counts[high] = std::max(counts[high] << 10, counts[high + 1] / 4);
  }
  for (int code = 0; code < 8; ++code) {
    const int high = std::max_element(counts, counts + 128) - counts;
    counts[high] = -1;
    codes[high] = code;
    header[code] = high;
    header[code + 8] = high | 128;
  }
}

// A PanelKernel's `compact`.
inline int64_t Compact(char* panel, int64_t depth) {
  const char* from = panel + CompactHeaderBytes(depth);
  char* to = panel + CompactHeaderBytes(depth);
  alignas(64) uint8_t code_of[128] = {};
  ChooseHighBytes(std::span(reinterpret_cast<const uint16_t*>(from), depth * kPanelColumns), panel,
                  code_of);
  for (int64_t step = 0; step < depth / 2; ++step, from += kWholeStepBytes) {
    U32 compact[3] = {};
    bool fits = true;
    for (int half = 0; half < 2; ++half) {
      const U32 first = LoadBits<U32>(from + 2 * half * sizeof(U32));
      const U32 second = LoadBits<U32>(from + (2 * half + 1) * sizeof(U32));
      const auto bytes = [&](int shift) {
        return _mm512_packus_epi16(__m512i(first >> shift & 0x00ff00ff),
                                   __m512i(second >> shift & 0x00ff00ff));
      };
      const __m512i high = bytes(8);
      const U32 codes = (U32(high) >> 4 & 0x08080808) |
                        U32(_mm512_permutex2var_epi8(_mm512_load_si512(code_of), high,
                                                     _mm512_load_si512(code_of + 64)));
      fits &= _mm512_cmpneq_epi8_mask(HighBytes(panel)[codes], high) == 0;
      compact[half] = U32(bytes(0));
      compact[2] |= codes << 4 * half;
    }
    if (fits) {
      std::memcpy(to, compact, kCompactStepBytes);
    } else {
      std::memmove(to, from, kWholeStepBytes);
      panel[kHighBytes + step / 8] |= 1 << step % 8;
    }
    to += fits ? kCompactStepBytes : kWholeStepBytes;
  }
  return to - panel;
}

struct CompactSlice : Slice {
  const char* header;
  const char** steps;  // The first tile moves this past the slice.
  PanelRow* copy;      // Where it leaves the weights, until it has.
};

template <int kRows, bool kCopies>
void RestoreAndMultiply(CompactSlice& slice, const void* const* rows, PanelRow* sums) {
  PanelRow tile[kRows];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kPanelVectors; ++v) tile[r][v] = sums[r][v];
  }
  CompactSlice given = slice;
  const char* step = *given.steps;
  const HighBytes high_bytes(given.header);
  for (int64_t input = given.inputs.begin; input < given.inputs.end; input += 2) {
    PanelRow weights;
    if constexpr (kCopies) {
      Prefetch<kWholeStepBytes>(given.prefetch, given.prefetch_stride);
    } else {
      const char* ahead = step + kNearPrefetch;
      Prefetch<kCompactStepBytes>(ahead, 64);
    }
    if (IsWhole(given.header, input >> 1)) [[unlikely]] {
      if constexpr (!kCopies) __builtin_prefetch(step + kNearPrefetch + kCompactStepBytes, 0, 2);
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) weights[v] = LoadBits<F32>(step + v * sizeof(F32));
      step += kWholeStepBytes;
    } else {
      const U32 codes = LoadBits<U32>(step + 2 * sizeof(U32));
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const __m512i low = _mm512_loadu_si512(step + half * sizeof(U32));
        const __m512i high = high_bytes[codes >> 4 * half];
        weights[2 * half] = F32(_mm512_unpacklo_epi8(low, high));
        weights[2 * half + 1] = F32(_mm512_unpackhi_epi8(low, high));
      }
      step += kCompactStepBytes;
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const F32 operand = DottedBf16::Operand(rows[r], input);
      for (int v = 0; v < kPanelVectors; ++v) {
        tile[r][v] = DottedBf16::Accumulate(weights[v], operand, tile[r][v]);
      }
    }
    if constexpr (kCopies) {
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) (*given.copy)[v] = weights[v];
      ++given.copy;
    }
  }
  *slice.steps = step;
  slice.prefetch = given.prefetch;
  slice.copy = nullptr;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = tile[r][v];
  }
}

template <int kRows>
void MultiplyOneOfSeveral(CompactSlice& slice, const void* const* rows, PanelRow* sums) {
  if (slice.copy != nullptr) return RestoreAndMultiply<kRows, true>(slice, rows, sums);
  MultiplyTile<DottedBf16, kRows>(slice, rows, sums);
}

inline void MultiplyCompactPanels(const PanelProduct& product) {
  using Tiles = std::array<void (*)(CompactSlice&, const void* const*, PanelRow*), kTileRows>;
  static constexpr Tiles kOnly = {RestoreAndMultiply<1, false>, RestoreAndMultiply<2, false>,
                                  RestoreAndMultiply<3, false>, RestoreAndMultiply<4, false>,
                                  RestoreAndMultiply<5, false>, RestoreAndMultiply<6, false>};
  // Several equal tiles have at least three rows each.
  static constexpr Tiles kSeveral = {nullptr,
                                     nullptr,
                                     MultiplyOneOfSeveral<3>,
                                     MultiplyOneOfSeveral<4>,
                                     MultiplyOneOfSeveral<5>,
                                     MultiplyOneOfSeveral<6>};
  const int64_t tiles = CeilDiv(product.rows.size(), kTileRows);
  const int64_t slices = tiles == 1 ? 1 : CeilDiv(product.depth, kMaxSliceDepth);
  const int64_t slice_depth = RoundUp(CeilDiv(product.depth, slices), 2);
  const char* steps = product.panels;
  int64_t step_bytes = kCompactStepBytes;  // In the last slice, as a guess at the next.
  PanelRow copy[kMaxSliceDepth / 2];
  PanelRow sums[kMaxPanelRows];
  for (int64_t panel = 0; panel < product.panel_count; ++panel) {
    const char* const header = std::exchange(steps, steps + CompactHeaderBytes(product.depth));
    for (int64_t input = 0; input < product.depth; input += slice_depth) {
      const Range inputs = {input, std::min(product.depth, input + slice_depth)};
      const char* const first = steps;
      const Slice copied = {reinterpret_cast<const char*>(copy), inputs,
                            first + inputs.size() / 2 * step_bytes,
                            CeilDiv(step_bytes, kStepPrefetches<DottedBf16> * tiles)};
      MultiplySlice<EXPERTD_BF16>(product, panel, tiles == 1 ? kOnly : kSeveral,
                                  CompactSlice{copied, header, &steps, copy}, sums);
      step_bytes = CeilDiv(steps - first, inputs.size() / 2);
    }
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_MOE_COMPACT_PANELS_H_
