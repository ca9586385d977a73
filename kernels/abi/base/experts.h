// A layer's resident expert weights, as a module is asked to store them.

#ifndef EXPERTD_KERNELS_ABI_BASE_EXPERTS_H_
#define EXPERTD_KERNELS_ABI_BASE_EXPERTS_H_

#include "kernels/abi/base/types.h"

// With gate g, up u, g' = min(g, limit) and u' = clamp(u, -limit, limit). Experts
// without a gate apply one of the first four to u alone, with no limit. The
// values are those of expertd.v1.ActivationKind.
typedef enum ExpertdActivationKind {
  EXPERTD_SILU = 0,        // g' * sigmoid(g') * u'
  EXPERTD_GELU = 1,        // gelu(g') * u', with erf
  EXPERTD_GELU_TANH = 2,   // gelu(g') * u', with tanh
  EXPERTD_RELU2 = 3,       // max(g', 0)^2 * u'
  EXPERTD_SWIGLUOAI = 4,   // g' * sigmoid(alpha * g') * (u' + beta)
  EXPERTD_SWIGLUSTEP = 5,  // min(g * sigmoid(g), limit) * u'
  // beta * tanh(g / beta) * sigmoid(g) * lambda * tanh(u / lambda); the last
  // two factors are plain u when lambda <= 0.
  EXPERTD_SITU = 6,
} ExpertdActivationKind;

typedef struct ExpertdActivation {
  ExpertdActivationKind kind;
  float limit;  // Infinity for none.
  float alpha;
  float beta;
  float lambda;
} ExpertdActivation;

// How a matrix's values are stored. Each has a row of traits in weight_formats.h. The values are
// those of expertd.v1.WeightFormat.
typedef enum ExpertdWeightFormat {
  EXPERTD_WEIGHTS_PLAIN = 0,
  EXPERTD_WEIGHTS_FP8 = 1,
  EXPERTD_WEIGHTS_MXFP4 = 2,
  EXPERTD_WEIGHTS_INT4 = 3,
  EXPERTD_WEIGHTS_NVFP4 = 4,
  EXPERTD_WEIGHTS_MXFP8 = 5,
  EXPERTD_WEIGHTS_INT8 = 6,
} ExpertdWeightFormat;

typedef struct ExpertdExpertsSpec {
  int64_t experts;       // How many are stored.
  int64_t hidden;        // H
  int64_t intermediate;  // I
  ExpertdDType dtype;    // Of activations and plain weights: bf16, f16, or on a CPU f32.
  int32_t gated;
  int32_t biased;
  ExpertdActivation activation;
  ExpertdWeightFormat format;
  // A scale serves this many rows by columns of a matrix, counted from its first,
  // or whole rows if group_columns is 0. It is 0 x 0 without scales.
  int32_t group_rows;
  int32_t group_columns;
  int32_t zero_points;
  // GPTQ's activation order: the columns of gate and up are in an order that is each expert's own.
  int32_t act_order;
} ExpertdExpertsSpec;

// One matrix of an expert. Values and scales have the dtypes that the format's traits give; 4-bit
// values come two to a u8. They and the zero points have dense rows of any stride.
typedef struct ExpertdMatrixSource {
  ExpertdTensor values;  // [rows, columns]
  ExpertdTensor scales;  // [groups of rows, groups of columns], the last of each maybe partial
  ExpertdTensor zeros;   // u8 from 0 to 15, in the scales' shape
  ExpertdTensor bias;    // [rows] dense f32, present exactly when the spec is biased
  float global_scale;    // Multiplies every scale, in a format that has one. Finite, and may be 0.
} ExpertdMatrixSource;

// One expert in host memory, borrowed for the length of the call.
typedef struct ExpertdExpertSource {
  ExpertdMatrixSource gate;  // [I, H]; its tensors are absent without a gate
  ExpertdMatrixSource up;    // [I, H]
  ExpertdMatrixSource down;  // [H, I]
  // [H] dense i32, present exactly with act_order: column j of gate and up multiplies
  // x[column_order[j]]. It is a permutation, which modules do not check.
  ExpertdTensor column_order;
} ExpertdExpertSource;

// The weights in a layout of the module's choosing.
typedef struct ExpertdExperts ExpertdExperts;

#endif  // EXPERTD_KERNELS_ABI_BASE_EXPERTS_H_
