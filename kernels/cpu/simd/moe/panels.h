// Rows of activations times panels of packed weights.
//
// A register tile is up to 6 rows by one panel: 12 of AVX2's 16 registers, or 24 of
// AVX-512's 32. If one tile holds all the rows, the weights are read once, and prefetched
// on the way. Otherwise a panel is taken in slices that stay in cache while every tile
// passes over them, and each tile prefetches its share of the next slice. So memory stays
// busy whether one row is multiplied or a hundred.

#ifndef EXPERTD_KERNELS_CPU_SIMD_MOE_PANELS_H_
#define EXPERTD_KERNELS_CPU_SIMD_MOE_PANELS_H_

#include "kernels/cpu/simd/base/vector.h"
#include "kernels/cpu/simd/moe/activation.h"

namespace expertd::cpu {
namespace {

inline constexpr int kPanelColumns = kPanelVectors * kLanes;
inline constexpr int kHalfVectors = kPanelVectors / 2;
inline constexpr int kTileRows = 6;
inline constexpr int64_t kMaxSliceDepth = 512;
// How many bytes ahead weights that are read once are prefetched. A loop that takes whole cache
// lines as fast as they come is best left to the hardware's prefetcher, which prefetches from
// further ahead would displace. Any other has few loads in flight, and must cover the latency.
inline constexpr int64_t kNearPrefetch = 768;
inline constexpr int64_t kFarPrefetch = 8192;

// A format says how to multiply a step of a panel: kInputs inputs of every column.
// These multiply in f32.
struct Widened {
  static constexpr ExpertdDType kOperand = EXPERTD_F32;
  static constexpr int kInputs = 1;

  static F32 Operand(const void* row, int64_t input) {
    return Splat(static_cast<const float*>(row)[input]);
  }
  static F32 Accumulate(F32 weights, F32 operand, F32 sum) { return Fma(weights, operand, sum); }
};

struct WidenedBf16 : Widened {
  using Weight = uint16_t;
  static constexpr PanelLayout kLayout = PanelLayout::kColumnPairs;

  static F32 Weights(const uint16_t* step, int vector) {
    const U32 pairs = LoadBits<U32>(step + vector % kHalfVectors * 2 * kLanes);
    return F32(vector < kHalfVectors ? pairs << 16 : pairs & 0xffff0000);
  }
};

struct WidenedF16 : Widened {
  using Weight = uint16_t;
  static constexpr PanelLayout kLayout = PanelLayout::kPlain;

  static F32 Weights(const uint16_t* step, int vector) {
    return Load(step, EXPERTD_F16, vector * kLanes);
  }
};

struct PlainF32 : Widened {
  using Weight = float;
  static constexpr PanelLayout kLayout = PanelLayout::kPlain;

  static F32 Weights(const float* step, int vector) {
    return Load(step, EXPERTD_F32, vector * kLanes);
  }
};

template <typename Format>
constexpr int kStepBytes = Format::kInputs * kPanelColumns * sizeof(typename Format::Weight);
template <typename Format>
constexpr int kStepPrefetches = CeilDiv(kStepBytes<Format>, 64);

using PanelRow = F32[kPanelVectors];

struct Slice {
  const char* weights;
  Range inputs;
  const char* prefetch;     // Each tile carries on from the one before.
  int64_t prefetch_stride;  // In bytes.
};

template <int kBytesRead>
[[gnu::always_inline]] inline void Prefetch(const char*& next, int64_t stride) {
  for (int i = 0; i < CeilDiv(kBytesRead, 64); ++i, next += stride) {
    __builtin_prefetch(next, /*rw=*/0, /*locality=*/2);
  }
}

template <typename Format, int kRows>
void MultiplyTile(Slice& slice, const void* const* rows, PanelRow* sums) {
  PanelRow tile[kRows];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kPanelVectors; ++v) tile[r][v] = sums[r][v];
  }
  const auto* step = reinterpret_cast<const typename Format::Weight*>(slice.weights);
  const char* prefetch = slice.prefetch;
  for (int64_t input = slice.inputs.begin; input < slice.inputs.end; input += Format::kInputs) {
    Prefetch<kStepBytes<Format>>(prefetch, slice.prefetch_stride);
    PanelRow weights;
    for (int v = 0; v < kPanelVectors; ++v) weights[v] = Format::Weights(step, v);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const F32 operand = Format::Operand(rows[r], input);
      for (int v = 0; v < kPanelVectors; ++v) {
        tile[r][v] = Format::Accumulate(weights[v], operand, tile[r][v]);
      }
    }
    step += Format::kInputs * kPanelColumns;
  }
  slice.prefetch = prefetch;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = tile[r][v];
  }
}

// Functions for tiles of 1, 2, ... rows.
template <typename Format>
constexpr std::array kTiles = {MultiplyTile<Format, 1>, MultiplyTile<Format, 2>,
                               MultiplyTile<Format, 3>, MultiplyTile<Format, 4>,
                               MultiplyTile<Format, 5>, MultiplyTile<Format, 6>};

// A vector of a panel's columns, from the product's bias or global scales. Zero if it has none.
inline F32 OfColumns(const float* values, int64_t panel, int vector) {
  if (values == nullptr) return F32{};
  return Load(values, EXPERTD_F32, (panel * kPanelVectors + vector) * kLanes);
}

// Sets the sums of `rows` to a panel's bias, unless they are to be scaled first.
inline void Start(const PanelProduct& product, int64_t panel, Range rows, PanelRow* sums) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const F32 bias = product.global_scales == nullptr ? OfColumns(product.bias, panel, v) : F32{};
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      sums[r][v] = product.continues ? Load(product.out + r * product.out_pitch, EXPERTD_F32,
                                            (panel * kPanelVectors + v) * kLanes)
                                     : bias;
    }
  }
}

// Writes one row's results for one panel.
template <ExpertdDType kOperand, ExpertdDType kResult>
void FinishRow(const PanelProduct& product, const PanelRow& sums, int64_t panel, char* out) {
  if (product.gated) {
    for (int v = 0; v < kHalfVectors; ++v) {
      Store(ActivateGated(*product.activation, sums[v], sums[kHalfVectors + v]), out, kOperand,
            (panel * kHalfVectors + v) * kLanes);
    }
    return;
  }
  for (int v = 0; v < kPanelVectors; ++v) {
    const int64_t column = (panel * kPanelVectors + v) * kLanes;
    if (product.activation != nullptr) {
      Store(Activate(product.activation->kind, sums[v]), out, kOperand, column);
    } else {
      Store(sums[v], out, kResult, column);
    }
  }
}

template <ExpertdDType kOperand, ExpertdDType kResult = EXPERTD_F32>
void Finish(const PanelProduct& product, int64_t panel, Range rows, PanelRow* sums) {
  for (int v = 0; product.global_scales != nullptr && v < kPanelVectors; ++v) {
    const F32 scales = OfColumns(product.global_scales, panel, v);
    const F32 bias = OfColumns(product.bias, panel, v);
    for (int64_t r = rows.begin; r < rows.end; ++r) sums[r][v] = Fma(sums[r][v], scales, bias);
  }
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    FinishRow<kOperand, kResult>(product, sums[r], panel, product.out + r * product.out_pitch);
  }
}

// A tile's results are written as soon as they are whole, so that the stores, which miss the
// cache, complete while the next tile is multiplied.
template <ExpertdDType kOperand, typename Tiles, typename AnySlice>
void MultiplySlice(const PanelProduct& product, int64_t panel, const Tiles& by_height,
                   AnySlice slice, PanelRow* sums) {
  // Equal tiles: a last one of a row or two would wait on its own sums.
  const int count = static_cast<int>(product.rows.size());
  const int tiles = CeilDiv(count, by_height.size());
  const int height = count / tiles;
  const int taller = count % tiles;
  Range rows = {0, 0};
  for (int tile = 0; tile < tiles; ++tile) {
    rows = {rows.end, rows.end + height + (tile < taller ? 1 : 0)};
    if (slice.inputs.begin == 0) Start(product, panel, rows, sums);
    by_height[rows.size() - 1](slice, &product.rows[rows.begin], sums + rows.begin);
    if (slice.inputs.end == product.depth) Finish<kOperand>(product, panel, rows, sums);
  }
}

template <typename Format>
void MultiplyPanels(const PanelProduct& product) {
  constexpr int64_t kAhead = kStepPrefetches<Format> >= 4 ? kNearPrefetch : kFarPrefetch;
  const int64_t tiles = CeilDiv(product.rows.size(), kTileRows);
  const int64_t prefetch_stride = CeilDiv(kStepBytes<Format> / kStepPrefetches<Format>, tiles);
  // Equal slices, since a slice prefetches as much as it reads.
  const int64_t slices = tiles == 1 ? 1 : CeilDiv(product.depth, kMaxSliceDepth);
  const int64_t slice_depth = RoundUp(CeilDiv(product.depth, slices), 2);
  const char* weights = product.panels;
  PanelRow sums[kMaxPanelRows];
  for (int64_t panel = 0; panel < product.panel_count; ++panel) {
    for (int64_t input = 0; input < product.depth; input += slice_depth) {
      const Range inputs = {input, std::min(product.depth, input + slice_depth)};
      const int64_t bytes = inputs.size() / Format::kInputs * kStepBytes<Format>;
      const bool last = panel + 1 == product.panel_count && inputs.end == product.depth;
      Slice slice = {weights, inputs, weights + (tiles == 1 ? kAhead : bytes), prefetch_stride};
      if (last && tiles > 1) slice = {weights, inputs, weights, 0};
      MultiplySlice<Format::kOperand>(product, panel, kTiles<Format>, slice, sums);
      weights += bytes;
    }
  }
}

template <typename Format>
constexpr PanelKernel kPlainKernel = {Format::kOperand, Format::kLayout, MultiplyPanels<Format>};

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_MOE_PANELS_H_
