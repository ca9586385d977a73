// Expert weights as the grouped GEMMs read them.
//
// A matrix is cut into *panels* of 128 rows, and a panel into *steps* of 64 columns,
// padded with zeros. A step is stored as the exact image that shared memory needs
// (swizzle.h). So a panel streams from one contiguous range, with no tensor map and no
// address arithmetic.
//
// The weights are the tensor cores' row operand and the tokens their columns, since
// columns come in any multiple of 8 and an expert may have few tokens. A lane then
// ends up with rows 16q + g + {0, 8, 64, 72} of a panel, its *quad*, for q < 4 and
// g < 8. Rows are ordered so that quad 8q + g holds four adjacent outputs, or the gate
// and up rows of two: the lane activates and stores them with no exchange.
//
// Quantised weights are widened in registers, so their steps are stored as the lanes want
// them. Of each *half* of a step, lane 4g + t has columns 8p + 2t and the next, its pair p,
// for p < 4 and each member of its quad. With 4-bit values that is one *unit* of 16 bytes, a
// word for each member, and a step is [half, q, lane].
//
// With 8-bit values, a row's *piece* of 16 columns has pairs t and 4 + t in its word t, and a step
// is [half, 8 rows, piece of the half, row]. wgmma takes FP8 in that form as it is, and ldmatrix
// gives a lane two units of it, for its top and bottom rows.
//
// A panel has a *record* of scales for each group of columns, with an entry for each quad:
// four f32 for FP8, four u8 for the MX formats, and for integers four of the activations' dtype,
// followed after all quads by any zero points as four u8. An FP8 scale is never zero.
//
// An NVFP4 record serves half a step, which is two groups. An entry has four e5m3 (fp8.h) for each.
// After all quads come the global scales of the even and of the odd members, which are never zero.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_PACKED_MATRIX_H_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_PACKED_MATRIX_H_

#include <cstdint>
#include <optional>

#include "kernels/abi/base/weight_formats.h"
#include "kernels/gpu/cuda/ptx/swizzle.h"

namespace expertd::cuda {

inline constexpr int kPanelRows = 128;
inline constexpr int kStepColumns = kRowBytes / 2;
inline constexpr int kMaxRecordBytes = kPanelRows * sizeof(float);
inline constexpr int kNvfp4GlobalsAt = 2 * kPanelRows;  // In a record.
// NVFP4 weights are widened too small by this factor, which their stored global scales make up for.
inline constexpr float kNvfp4Shrink = 256;

// The three layouts of a step above, for values of 16, 8 and 4 bits.
enum class StepLayout { kSwizzled, kPieces, kNibbles };

// A width that has no layout does not compile: see Weights.
constexpr std::optional<StepLayout> LayoutOf(const FormatTraits& format) {
  const int bits = format.ValueBits(EXPERTD_BF16);
  if (bits == 16) return StepLayout::kSwizzled;
  if (bits == 8) return StepLayout::kPieces;
  if (bits == 4) return StepLayout::kNibbles;
  return std::nullopt;
}

// How many units a lane has of half a step.
EXPERTD_HOST_DEVICE constexpr int UnitsOf(StepLayout layout) {
  return layout == StepLayout::kSwizzled ? 4 : layout == StepLayout::kPieces ? 2 : 1;
}
EXPERTD_HOST_DEVICE constexpr int StepBytes(StepLayout layout) {
  return 2 * UnitsOf(layout) * kPanelRows * 16;
}

EXPERTD_HOST_DEVICE constexpr int QuadRow(int quad, int member) {
  return quad / 8 * 16 + quad % 8 + member % 2 * 8 + member / 2 * 64;
}
// In a step of quantised weights. `lane` counts through all four q.
EXPERTD_HOST_DEVICE constexpr int UnitOffset(StepLayout layout, int half, int unit, int lane) {
  return ((half * UnitsOf(layout) + unit) * kPanelRows + lane) * 16;
}

// In a step of 8-bit weights. `piece` counts through the step.
EXPERTD_HOST_DEVICE constexpr int PieceOffset(int row, int piece) {
  return (((piece / 2 * (kPanelRows / 8) + row / 8) * 2 + piece % 2) * 8 + row % 8) * 16;
}
// The place in its piece of one of the eight pairs of columns.
EXPERTD_HOST_DEVICE constexpr int PairOffset(int pair) { return pair % 4 * 4 + pair / 4 * 2; }

// One matrix of every expert, in device memory.
struct PackedMatrix {
  char* weights;  // [experts, panels, steps, StepBytes(layout)]
  char* scales;   // [experts, panels, groups, record_bytes], or null
  float* bias;    // [experts, panels, 32 quads, 4], or null
  StepLayout layout;
  int32_t panels;
  int32_t steps;
  int32_t columns;
  int32_t groups;
  int32_t record_bytes;    // 16 if all quads share one entry.
  uint32_t group_inverse;  // 2^31 over a group's halves, rounded up, or 0.
  bool gated;
  bool zero_points;

  // Of a token's results, padding included.
  EXPERTD_HOST_DEVICE int32_t outputs() const {
    return panels * (gated ? kPanelRows / 2 : kPanelRows);
  }

  EXPERTD_HOST_DEVICE int64_t PanelIndex(int expert, int panel) const {
    return int64_t{expert} * panels + panel;
  }
  EXPERTD_HOST_DEVICE char* Panel(int expert, int panel) const {
    return weights + PanelIndex(expert, panel) * steps * StepBytes(layout);
  }
  // The scales that serve a half of a step. `half` counts through all of the panel's steps.
  EXPERTD_HOST_DEVICE char* Record(int expert, int panel, uint32_t half) const {
    const uint32_t group = uint64_t{2 * half + 1} * group_inverse >> 32;
    return scales + (PanelIndex(expert, panel) * groups + group) * record_bytes;
  }
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_PACKED_MATRIX_H_
