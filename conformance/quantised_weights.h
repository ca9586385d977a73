// Random quantised matrices, whose scales are far enough apart that a wrong one shows.

#ifndef EXPERTD_CONFORMANCE_QUANTISED_WEIGHTS_H_
#define EXPERTD_CONFORMANCE_QUANTISED_WEIGHTS_H_

#include <cstdint>

#include "conformance/arena.h"
#include "kernels/abi/base/weight_formats.h"

namespace expertd::conformance {

enum class Fp8Values {
  // A group's values shrink as its scale grows, by up to 2^12, so that all groups count.
  kBalanced,
  kSubnormal,
  kEveryCode,
};

struct Quantisation {
  static constexpr int64_t kTensor = 0;
  static constexpr int64_t kProjection = -1;  // w13 has a scale for each half.

  ExpertdWeightFormat format = EXPERTD_WEIGHTS_PLAIN;
  int64_t group_rows = 1;     // Or one of the above.
  int64_t group_columns = 0;  // 0 for whole rows.
  bool zero_points = false;
  bool packed = false;                // FP4 in blocks; INT4 and its zero points in i32.
  ExpertdDType scales = EXPERTD_F32;  // Where the format's are floats.
  Fp8Values values = Fp8Values::kBalanced;
  bool zero_scales = false;  // One in four; the smallest there is for E8M0. One global scale too.
  // E8M0: each row's second group is zeros under a huge scale, as padding may be.
  bool huge_scale_of_zeros = false;
  bool global_halves = false;  // w13 has a global scale for each projection.
  bool act_order = false;      // No RPC can store such experts.
};

struct QuantisedStack {
  ExpertdTensor matrix;
  ExpertdTensor scales;
  ExpertdTensor zeros;
  ExpertdTensor global_scales;
};

// Of [E, rows, columns] values that keep the variance of what they multiply, times gain^2.
// 4-bit and integer values are any code, under scales that span 2^7.
QuantisedStack RandomStack(Arena& arena, const Quantisation& how, ops::Dims shape, double gain);

}  // namespace expertd::conformance

#endif  // EXPERTD_CONFORMANCE_QUANTISED_WEIGHTS_H_
