// Rows of activations times the panels of an expert's image, which is what GPUs multiply.
//
// A slice at a time becomes the CPU's own panels in a buffer that stays in cache, so every
// instruction set's kernels serve as they are. Each slice continues the sums of the one before, so
// their size changes no bit.

#ifndef EXPERTD_KERNELS_CPU_SIMD_MOE_IMAGES_H_
#define EXPERTD_KERNELS_CPU_SIMD_MOE_IMAGES_H_

#include "kernels/cpu/simd/moe/activation.h"
#include "kernels/cpu/simd/moe/image_slices.h"

namespace expertd::cpu {
namespace {

// A few rows read a slice once, from the first cache. More, or matrix tiles, would spend too
// long on loading and storing its sums.
inline int64_t ImageSliceDepth(const ImageProduct& work) {
  constexpr int64_t kSmallSliceBytes = 16 << 10;
  if (work.product.rows.size() > 4 || work.kernel.evenly_spaced_rows)
    return ImageProduct::kMaxSliceDepth;
  return kSmallSliceBytes / StepBytes(work.matrix.layout) * kStepColumns;
}

inline void ScaleAndBias(const ImageResults& work, int panel, ImageSums& sums) {
  const ImageMatrix& matrix = work.matrix;
  if (work.format.global_scale) {
    float scales[2];
    std::memcpy(scales, matrix.Record(work.image, panel, 0) + kNvfp4GlobalsAt, sizeof scales);
    for (int place = 0; place < kPanelRows; place += 2) {
      sums[place] *= scales[0] / kNvfp4Shrink;
      sums[place + 1] *= scales[1] / kNvfp4Shrink;
    }
  }
  if (matrix.bias == nullptr) return;
  const float* const bias = matrix.Bias(work.image, panel);
  for (int place = 0; place < kPanelRows; ++place) sums[place] += bias[place];
}

// Writes operands for the next matrix, in the order that its kernel needs.
template <int kPlacesOfOutput>
void ActivateImageRow(const ImageResults& work, const ImageSums& sums, char* out) {
  constexpr int kOutputs = kPanelRows / kPlacesOfOutput;
  float gates[kOutputs], ups[kOutputs];
  const auto take = [&](int to, int from) {
    gates[to] = sums[kPlacesOfOutput * from];
    ups[to] = sums[kPlacesOfOutput * (from + 1) - 1];
  };
  if (work.order == nullptr) {
    for (int i = 0; i < kOutputs; ++i) take(i, i);
  } else {
    for (int i = 0; i < kOutputs; ++i) take(i, i / 32 * 32 + (*work.order)[i % 32]);
  }
  const ExpertdActivation& activation = *work.activation;
  for (int i = 0; i < kOutputs; i += kLanes) {
    const F32 up = LoadBits<F32>(ups + i);
    Store(kPlacesOfOutput == 2 ? ActivateGated(activation, LoadBits<F32>(gates + i), up)
                               : Activate(activation.kind, up),
          out, work.operand, i);
  }
}

inline void FinishImageRow(const ImageResults& work, int panel, ImageSums& sums, char* out) {
  ScaleAndBias(work, panel, sums);
  if (work.activation == nullptr) {
    std::memcpy(out, sums, sizeof sums);
  } else if (work.matrix.gated) {
    ActivateImageRow<2>(work, sums, out);
  } else {
    ActivateImageRow<1>(work, sums, out);
  }
}

inline void MultiplyImage(const ImageProduct& work) {
  const PanelProduct& whole = work.product;
  const PanelKernel& kernel = work.kernel;
  const int64_t count = std::ssize(whole.rows), depth = ImageSliceDepth(work);
  auto* const totals = reinterpret_cast<ImageSums*>(work.workspace + ImageProduct::kSliceBytes);
  const ImageResults results = {work.format,      work.matrix,    work.image,
                                whole.activation, kernel.operand, work.order};
  const int64_t result_bytes = whole.activation == nullptr ? sizeof(ImageSums)
                                                           : kPanelRows / (whole.gated ? 2 : 1) *
                                                                 ElementBytes(kernel.operand);
  ImageSlicer slicer(work, depth);
  const void* rows[kMaxPanelRows];
  for (int n = 0; n < whole.panel_count; ++n) {
    for (int64_t input = 0; input < whole.depth; input += depth) {
      const Range inputs = {input, std::min(whole.depth, input + depth)};
      slicer.Cut(work.first_panel + n, inputs);
      const int64_t offset = kernel.split == nullptr
                                 ? input * ElementBytes(kernel.operand)
                                 : kernel.split_offset(input, whole.depth, whole.block_depth);
      for (int64_t r = 0; r < count; ++r)
        rows[r] = static_cast<const char*>(whole.rows[r]) + offset;
      kernel.multiply({.rows = std::span(rows, count),
                       .row_pitch = whole.row_pitch,
                       .panels = work.workspace,
                       .panel_count = kPanelRows / work.panel_columns,
                       .depth = inputs.size(),
                       .block_depth = whole.block_depth,
                       .dtype = whole.dtype,
                       .out = reinterpret_cast<char*>(totals),
                       .out_pitch = sizeof(ImageSums),
                       .continues = input > 0});
    }
    for (int64_t r = 0; r < count; ++r) {
      FinishImageRow(results, work.first_panel + n, totals[r],
                     whole.out + r * whole.out_pitch + n * result_bytes);
    }
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_MOE_IMAGES_H_
