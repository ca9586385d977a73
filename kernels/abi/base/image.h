// An expert's *image*: all its weights in one run of bytes. Every GPU module multiplies images, and
// so can the CPU. So one copy in host memory serves both, and fetching an expert is one plain copy.
// The order of the bytes is the one that NVIDIA's tensor cores want.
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
// and up rows of two: the lane activates and stores them with no exchange. Member m of
// quad n has the *place* 4n + m.
//
// Quantised weights are widened in registers, so their steps are stored as the lanes want
// them. Of each *half* of a step, lane 4g + t has columns 8p + 2t and the next, its pair p,
// for p < 4 and each member of its quad. With 4-bit values that is one *unit* of 16 bytes, a
// word for each member, and a step is [half, q, lane]. A pair's values lie 16 bits apart, and
// NibbleOfPair says where in those.
//
// With 8-bit values, a row's *piece* of 16 columns has pairs t and 4 + t in its word t, and a step
// is [half, 8 rows, piece of the half, row]. wgmma takes FP8 in that form as it is, and ldmatrix
// gives a lane two units of it, for its top and bottom rows.
//
// A panel has a *record* of scales for each group of columns, with an entry for each quad:
// four f32 for FP8, four u8 for the MX formats, and for integers four of the activations' dtype,
// followed after all quads by any zero points as four u8. An FP8 scale is never zero, and an INT4
// scale only in padding, whose results no GEMM reads. MXFP4 also has each row's *top scale*, the
// largest of its groups that are not all zeros. No scale in the row is larger.
//
// An NVFP4 record serves half a step, which is two groups. An entry has four e5m3 (fp8.h) for each.
// After all quads come the global scales of the even and of the odd members, which are never zero.

#ifndef EXPERTD_KERNELS_ABI_BASE_IMAGE_H_
#define EXPERTD_KERNELS_ABI_BASE_IMAGE_H_

#include <cstdint>
#include <optional>

#include "kernels/abi/base/swizzle.h"
#include "kernels/abi/base/weight_formats.h"

namespace expertd {

inline constexpr int kPanelRows = 128;
inline constexpr int kStepColumns = kRowBytes / 2;
inline constexpr int kMaxRecordBytes = kPanelRows * sizeof(float);
inline constexpr int kNvfp4GlobalsAt = 2 * kPanelRows;  // In a record.
// NVFP4 weights are widened too small by this factor, which their stored global scales make up for.
inline constexpr float kNvfp4Shrink = 256;

// Which nibble of 16 bits has pair p, and also the pair that nibble p has. So the low nibbles of a
// word's bytes have the first 16 columns of half a step, and the high ones the rest.
EXPERTD_HOST_DEVICE constexpr int NibbleOfPair(int p) { return p % 2 * 2 + p / 2; }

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

// One matrix of images that lie one after another. The pointers are into the first image.
struct ImageMatrix {
  char* weights;       // [panels, steps, StepBytes(layout)]
  char* scales;        // [panels, groups, record_bytes], or null
  char* top_scales;    // [panels, places] u8, or null
  char* bias;          // [panels, places] f32, or null
  char* column_order;  // [columns] i32, or null: see ExpertdExpertSource
  int64_t image_bytes;
  StepLayout layout;
  int32_t panels;
  int32_t steps;
  int32_t rows;  // Of the gate alone, if it is gated. Neither this nor `columns` counts padding.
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

  EXPERTD_HOST_DEVICE char* Panel(int image, int panel) const {
    return weights + image * image_bytes + int64_t{panel} * steps * StepBytes(layout);
  }
  // The group of scales that serves a half of a step. `half` counts through all of a panel's steps.
  EXPERTD_HOST_DEVICE uint32_t GroupOf(uint32_t half) const {
    return uint64_t{2 * half + 1} * group_inverse >> 32;
  }
  EXPERTD_HOST_DEVICE char* Record(int image, int panel, uint32_t half) const {
    return scales + image * image_bytes + (int64_t{panel} * groups + GroupOf(half)) * record_bytes;
  }
  EXPERTD_HOST_DEVICE uint8_t* TopScales(int image, int panel) const {
    return reinterpret_cast<uint8_t*>(top_scales + image * image_bytes) + panel * kPanelRows;
  }
  EXPERTD_HOST_DEVICE float* Bias(int image, int panel) const {
    return reinterpret_cast<float*>(bias + image * image_bytes) + panel * kPanelRows;
  }
  EXPERTD_HOST_DEVICE int32_t* ColumnOrder(int image) const {
    return reinterpret_cast<int32_t*>(column_order + image * image_bytes);
  }
};

struct Images {
  ImageMatrix gate_up;
  ImageMatrix down;
};

inline int32_t RecordBytes(const ExpertdExpertsSpec& spec) {
  if (spec.format == EXPERTD_WEIGHTS_NVFP4) return kNvfp4GlobalsAt + 16;
  const int row_bytes = ElementBytes(ScaleDType(spec)) + (spec.zero_points ? 1 : 0);
  // With blocks, all quads share one entry: a panel's gate rows lie in one block, as do its up
  // rows.
  return (spec.group_rows > 1 ? 4 : kPanelRows) * row_bytes;
}

// Takes the matrix's room from `image`.
inline ImageMatrix LayOutMatrix(const ExpertdExpertsSpec& spec, int64_t rows, int64_t columns,
                                bool gated, BumpAllocator& image) {
  const FormatTraits& format = FormatTraitsOf(spec.format);
  ImageMatrix matrix{
      .layout = LayoutOf(format).value_or(StepLayout::kSwizzled),
      .panels = static_cast<int32_t>(CeilDiv(gated ? 2 * rows : rows, kPanelRows)),
      .steps = static_cast<int32_t>(CeilDiv(columns, kStepColumns)),
      .rows = static_cast<int32_t>(rows),
      .columns = static_cast<int32_t>(columns),
      .gated = gated,
      .zero_points = spec.zero_points != 0,
  };
  const int64_t panels = matrix.panels;
  matrix.weights = image.Take<char>(panels * matrix.steps * StepBytes(matrix.layout));
  if (format.quantised()) {
    // The halves that one record serves, or 0 for all.
    const int64_t halves = CeilDiv(spec.group_columns, kStepColumns / 2);
    matrix.groups = halves > 0 ? CeilDiv(2 * matrix.steps, halves) : 1;
    matrix.group_inverse = halves > 0 ? CeilDiv(int64_t{1} << 31, halves) : 0;
    matrix.record_bytes = RecordBytes(spec);
    matrix.scales = image.Take<char>(panels * matrix.groups * matrix.record_bytes);
  }
  if (spec.format == EXPERTD_WEIGHTS_MXFP4)
    matrix.top_scales = image.Take<char>(panels * kPanelRows);
  if (spec.biased) matrix.bias = image.Take<char>(panels * kPanelRows * sizeof(float));
  return matrix;
}

// For 16-bit activations. `first` is aligned to 256 bytes, or is null to find only the sizes.
inline Images LayOutImages(const ExpertdExpertsSpec& spec, void* first) {
  BumpAllocator image(first);
  Images images = {LayOutMatrix(spec, spec.intermediate, spec.hidden, spec.gated != 0, image),
                   LayOutMatrix(spec, spec.hidden, spec.intermediate, /*gated=*/false, image)};
  if (spec.act_order) images.gate_up.column_order = image.Take<char>(spec.hidden * sizeof(int32_t));
  images.gate_up.image_bytes = images.down.image_bytes = image.bytes();
  return images;
}

// Of one expert. It is a multiple of 256.
inline uint64_t ImageBytes(const ExpertdExpertsSpec& spec) {
  return LayOutImages(spec, nullptr).down.image_bytes;
}

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_BASE_IMAGE_H_
