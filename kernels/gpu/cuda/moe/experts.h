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
// FP8 weights are also an operand as they are. A row's *piece* of 16 columns has pairs t and
// 4 + t in its word t, and a step is [half, 8 rows, piece of the half, row]. Both wgmma and
// ldmatrix read that, and the latter gives a lane two units, for its top and bottom rows.
//
// A panel has a *record* of scales for each group of columns, with an entry for each quad:
// four f32 for FP8, four u8 for MXFP4, and for INT4 four of the activations' dtype, followed
// after all quads by any zero points as four u8. An FP8 scale is never zero.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_EXPERTS_H_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_EXPERTS_H_

#include <cstdint>

#include "kernels/abi/experts.h"
#include "kernels/abi/support.h"
#include "kernels/gpu/cuda/ptx/swizzle.h"

namespace expertd::cuda {

inline constexpr int kPanelRows = 128;
inline constexpr int kStepColumns = kRowBytes / 2;
inline constexpr int kMaxRecordBytes = kPanelRows * sizeof(float);

EXPERTD_HOST_DEVICE constexpr int UnitsOf(ExpertdWeightFormat format) {
  return format == EXPERTD_WEIGHTS_PLAIN ? 4 : format == EXPERTD_WEIGHTS_FP8 ? 2 : 1;
}
EXPERTD_HOST_DEVICE constexpr int StepBytes(ExpertdWeightFormat format) {
  return 2 * UnitsOf(format) * kPanelRows * 16;
}
EXPERTD_HOST_DEVICE constexpr int QuadRow(int quad, int member) {
  return quad / 8 * 16 + quad % 8 + member % 2 * 8 + member / 2 * 64;
}
// Of quantised weights. `lane` counts through all four q.
EXPERTD_HOST_DEVICE constexpr int UnitOffset(ExpertdWeightFormat format, int half, int unit,
                                             int lane) {
  return ((half * UnitsOf(format) + unit) * kPanelRows + lane) * 16;
}

// Of FP8 weights. `piece` counts through the step.
EXPERTD_HOST_DEVICE constexpr int PieceOffset(int row, int piece) {
  return (((piece / 2 * (kPanelRows / 8) + row / 8) * 2 + piece % 2) * 8 + row % 8) * 16;
}
// The place in its piece of one of the eight pairs of columns.
EXPERTD_HOST_DEVICE constexpr int PairOffset(int pair) { return pair % 4 * 4 + pair / 4 * 2; }

// One matrix of every expert, in device memory.
struct PackedMatrix {
  char* weights;  // [experts, panels, steps, StepBytes(format)]
  char* scales;   // [experts, panels, groups, record_bytes], or null
  float* bias;    // [experts, panels, 32 quads, 4], or null
  ExpertdWeightFormat format;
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
    return weights + PanelIndex(expert, panel) * steps * StepBytes(format);
  }
  // That of a panel's half-th half.
  EXPERTD_HOST_DEVICE char* Record(int expert, int panel, uint32_t half) const {
    const uint32_t group = uint64_t{2 * half + 1} * group_inverse >> 32;
    return scales + (PanelIndex(expert, panel) * groups + group) * record_bytes;
  }
};

}  // namespace expertd::cuda

struct ExpertdExperts {
  int device_index;
  ExpertdExpertsSpec spec;
  void* memory;  // Holds both matrices.
  expertd::cuda::PackedMatrix gate_up;
  expertd::cuda::PackedMatrix down;
};

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_EXPERTS_H_
