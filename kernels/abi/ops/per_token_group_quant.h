// PerTokenGroupQuant: FP8 values, and a scale for each group of a row's columns.

#ifndef EXPERTD_KERNELS_ABI_OPS_PER_TOKEN_GROUP_QUANT_H_
#define EXPERTD_KERNELS_ABI_OPS_PER_TOKEN_GROUP_QUANT_H_

#include "kernels/abi/types.h"

// In f32, with true divisions: s = max(amax, epsilon) / F; if `ue8m0`, s is then
// max(s, 1e-10) rounded up to a power of two; a value is x / s, clamped to +-F and
// rounded to nearest even. A NaN does not count towards amax, and a quotient that
// is NaN is stored as 0x7f (fn) or 0x80 (fnuz). Every back end gives the same bytes.
typedef struct ExpertdPerTokenGroupQuantArgs {
  ExpertdTensor x;       // [T, C] f32, f16 or bf16; C is a multiple of group_size
  ExpertdTensor values;  // out [T, C] FP8
  ExpertdTensor scales;  // out [T, C / group_size] f32, or its transpose
  int64_t group_size;
  float epsilon;
  uint8_t ue8m0;
  uint8_t transposed_scales;
} ExpertdPerTokenGroupQuantArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_PER_TOKEN_GROUP_QUANT_H_
