// out[row] = activation(weights[row's expert] * in[row] + bias), for every planned row.
//
// A block multiplies up to 64 of one expert's rows by a *part* of its weights: 64 rows of a
// matrix, or 32 of the gate and the same 32 of up. One body serves both of an expert's GEMMs.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_GROUPED_GEMM_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_GROUPED_GEMM_H_

#include <cstdint>

#include "kernels/gpu/portable/base/tile.h"
#include "kernels/gpu/portable/moe/activation.h"
#include "kernels/gpu/portable/moe/fused_moe_plan.h"
#include "kernels/gpu/portable/moe/image_row.h"

namespace expertd::portable {

// A source of tile.h.
struct TokenRow {
  const uint16_t* values;
  int count;

  EXPERTD_DEVICE TileRunBits Load(int depth) const {
    return LoadUpTo(values + depth, count - depth);
  }
  EXPERTD_DEVICE static TileRunBits Decode(const TileRunBits& raw) { return raw; }
};

template <typename Product>
struct GroupedGemmBody {
  static constexpr int kThreads = kTileThreads;
  using Local = TileLocal<Product>;

  ImageWeights weights;
  const TileRun* tiles;
  const int32_t* tile_count;
  // The first GEMM gathers its rows through these and activates; the second, for which
  // they are null, reads `in`.
  const uint16_t* const* row_sources;
  const uint16_t* in;
  int64_t in_stride;
  uint16_t* out;  // [rows, weights.outputs()]
  Activation activation;

  EXPERTD_HOST_DEVICE int32_t part_shift() const { return weights.gated ? 5 : 6; }
  EXPERTD_HOST_DEVICE int32_t parts() const { return ((weights.rows - 1) >> part_shift()) + 1; }

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int32_t tile = wave.block() / parts();
    if (tile >= *tile_count) return;
    const Work work = WorkOf(tiles[tile], wave.block(), parts(), kTileSide);
    const int line = TileLine(wave), width = 1 << part_shift(), first = work.part * width;

    TokenRow token = {in, 0};
    if (line < work.rows) {
      const int64_t row = work.first_row + line;
      token = {row_sources != nullptr ? row_sources[row] : in + row * in_stride, weights.columns};
    }
    const ImageRow<Wave> column(weights, work.expert,
                                weights.PlaceOf(first + (line & (width - 1)), line >= width));
    MultiplyTile(wave, local, token, column, work.rows, weights.columns, weights.dtype);

    const int at = wave.thread() & (width - 1);
    if (first + at >= weights.rows) return;
    const bool gated = weights.gated;
    const float bias = weights.BiasAt(work.expert, weights.PlaceOf(first + at, false));
    const float up_bias =
        gated ? weights.BiasAt(work.expert, weights.PlaceOf(first + at, true)) : 0;
    for (int row = wave.thread() >> part_shift(); row < work.rows;
         row += kThreads >> part_shift()) {
      const float* const sums = local.sums.values[row];
      float value = sums[at] + bias;
      if (row_sources != nullptr) {
        const float up = gated ? sums[width + at] + up_bias : 1;
        value = activation.is_common() ? activation.Common<Wave>(value, up)
                                       : activation.Rare(value, up);
      }
      out[int64_t{work.first_row + row} * weights.outputs() + first + at] =
          Narrow<Wave>(value, weights.dtype);
    }
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_GROUPED_GEMM_H_
