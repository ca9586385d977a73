// Copies the tokens that FusedMoe's first GEMM cannot read in place: rows that do not start on 16
// bytes, that are to be weighted first, or that each expert takes in an order of its own.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_STAGE_INPUTS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_STAGE_INPUTS_H_

#include <cstdint>

#include "kernels/abi/base/image.h"
#include "kernels/gpu/portable/base/element.h"
#include "kernels/gpu/portable/moe/fused_moe_plan.h"

namespace expertd::portable {

// A block writes one row: a token's, or with activation order a slot's.
struct StageInputsBody {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  PlanSegment segment;  // Here its x may have any alignment.
  ImageMatrix gate_up;
  const int32_t* images;  // See ExpertdFusedMoeArgs.
  int32_t first_expert, experts;
  int32_t copies;  // Of each token: K with activation order, and otherwise 1.
  ExpertdDType dtype;
  bool weight_on_input;
  uint16_t* staged;  // out [tokens, copies, stride]
  int64_t stride;

  // Null for x's own order. A skipped slot is copied too: the client may change its id before the
  // GEMM's plan reads it, and must not get what an earlier call left in scratch.
  template <typename Wave>
  EXPERTD_DEVICE const int32_t* ColumnOrder(const Wave& wave, int64_t token, int32_t pick) const {
    if (gate_up.column_order == nullptr) return nullptr;
    int32_t image = segment.StoredExpert(wave, token, pick, copies, first_expert, experts);
    if (image >= 0 && images != nullptr) image = LoadIndex(images, EXPERTD_I32, image);
    return image < 0 ? nullptr : gate_up.ColumnOrder(image);
  }

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int64_t row = wave.block(), token = row / copies;
    const int32_t* const order = ColumnOrder(wave, token, row - token * copies);
    float weight = 1;
    if (weight_on_input) {
      weight = segment.weights[token * segment.weights_stride];
      weight = Widen<Wave>(Narrow<Wave>(weight, dtype), dtype);
    }
    const uint16_t* const x = segment.x + token * segment.x_stride;
    const uint32_t columns = gate_up.columns;
#pragma unroll 4
    for (uint32_t column = wave.thread(); column < columns; column += kThreads) {
      // An image whose fetch has failed may hold anything, which must not become a wild read.
      const uint32_t from = order == nullptr ? column : order[column];
      const float value = Widen<Wave>(x[from < columns ? from : 0], dtype);
      staged[row * stride + column] = Narrow<Wave>(value * weight, dtype);
    }
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_STAGE_INPUTS_H_
