// From the stacked tensors that frontends hold to the experts that a module stores.

#ifndef EXPERTD_KERNELS_OPS_EXPERTS_H_
#define EXPERTD_KERNELS_OPS_EXPERTS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/abi/base/experts.h"
#include "kernels/abi/module.h"

namespace expertd::ops {

absl::Status Check(const ExpertdExpertsSpec& spec);

// That experts first_expert, first_expert + 1, ... all lie below global_experts.
absl::Status CheckExpertRange(const ExpertdExpertsSpec& spec, int64_t first_expert,
                              int64_t global_experts);

struct ActivationOptions {
  ExpertdActivationKind kind = EXPERTD_SILU;
  std::optional<float> limit;
  std::optional<float> alpha;
  std::optional<float> beta;
  std::optional<float> linear_beta;
};

// Fills in the kind's defaults, and refuses a parameter that the kind does not use.
absl::StatusOr<ExpertdActivation> MakeActivation(const ActivationOptions& options);

// The order of w13's rows. The values are those of expertd.v1.GateLayout.
enum class GateLayout { kGateFirst = 0, kUpFirst = 1, kInterleaved = 2, kNoGate = 3 };

// A quantised matrix of R rows and C columns an expert comes in one of these forms, where
// G is the number of groups in a row, the last of them maybe partial.
//
//   FP8    e4m3fn or its bytes as u8, [E, R, C]. Float scales: [E, ceil(R / 128), G] for
//          blocks, which run over w13 as a whole; [E, R, G] for 128 columns; [E, R] or
//          [E, R, 1] for rows; [E], [E, 1] or [E, 1, 1] for the tensor; or [E, 2] for w13's
//          two projections, in the order of their first rows.
//   MXFP4  u8 [E, R, C / 32, 16] or [E, R, C / 2]. u8 scales [E, R, C / 32].
//   INT4   i32 [E, R, C / 8] or u8 [E, R, C / 2]. Float scales [E, R, G] or [E, R], which
//          are rounded to the activations' dtype. Zero points are u8 in the scales' shape,
//          or i32 with row 8j + i in bits 4i to 4i + 3 of row j.
//   NVFP4  u8 [E, R, C / 16, 8] or [E, R, C / 2]. Scales [E, R, C / 16], e4m3fn or its bytes as u8.
//          Float global scales [E], or [E, 2] for w13's two projections.
//   MXFP8  e4m3fn or its bytes as u8, [E, R, C]. u8 scales [E, R, C / 32].
//   INT8   signed bytes as u8, [E, R, C]. Scales as INT4's.
struct StackedExperts {
  ExpertdTensor w13;  // [E, 2I, H] f32, f16 or bf16; [E, I, H] without a gate
  ExpertdTensor w2;   // [E, H, I]
  ExpertdTensor b13;  // [E, w13's rows] of any float dtype, optional
  ExpertdTensor b2;   // [E, H] of any float dtype, optional
  GateLayout layout = GateLayout::kGateFirst;
  ExpertdWeightFormat format = EXPERTD_WEIGHTS_PLAIN;
  ExpertdTensor w13_scale = {};
  ExpertdTensor w2_scale = {};
  ExpertdTensor w13_zeros = {};  // Optional; 8 if left out.
  ExpertdTensor w2_zeros = {};
  ExpertdTensor w13_global_scale = {};
  ExpertdTensor w2_global_scale = {};
  // Of activations. If absent: that of plain weights, f16 for integers with f16 scales, or bf16.
  ExpertdDType dtype = EXPERTD_ABSENT;
  // An integer format's columns to a scale. If 0, w13's rows split into equal groups, or w2's if
  // those are one group each.
  int64_t group_size = 0;
};

// Checks the tensors against each other, and the result. Reads no data pointer.
absl::StatusOr<ExpertdExpertsSpec> MakeSpec(const StackedExperts& stacked,
                                            const ExpertdActivation& activation);

// Reads quantised tensors in host memory, for the values that weight_format.h refuses.
absl::Status CheckValues(const StackedExperts& stacked, const ExpertdExpertsSpec& spec);

// One expert of tensors in host memory that MakeSpec has accepted. It borrows the
// matrices, and owns f32 copies of the biases (zeros for one of a pair left out), and
// copies of the scales and zero points that are not yet in the spec's form.
class ExpertSlice {
 public:
  ExpertSlice(const StackedExperts& stacked, int64_t expert);
  ExpertSlice(ExpertSlice&&) = default;
  ExpertSlice& operator=(ExpertSlice&&) = default;

  const ExpertdExpertSource& source() const { return source_; }

 private:
  std::vector<std::vector<char>> copies_;
  ExpertdExpertSource source_ = {};
};

// Which kernels may run a call on some experts, by how they round.
struct Rounding {
  // Kernels that quantise activations in this way may run, beside those that quantise nothing.
  ExpertdQuantising quantising = EXPERTD_QUANTISES_NOTHING;
  bool batch_invariant = false;  // Only those that give a token the same bits in any call.
};

// Weights that a module holds, borrowed.
struct StoredExperts {
  const ExpertdExperts* handle;
  ExpertdExpertsSpec spec;
  bool cached = false;  // They lie in host memory, and the handle is on the slots of a cache.
  Rounding rounding = {};
};

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_EXPERTS_H_
