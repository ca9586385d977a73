// The activations of kernels/abi/base/experts.h.

#ifndef EXPERTD_KERNELS_CPU_SIMD_MOE_ACTIVATION_H_
#define EXPERTD_KERNELS_CPU_SIMD_MOE_ACTIVATION_H_

#include "kernels/cpu/simd/base/math.h"

namespace expertd::cpu {
namespace {

// One of the four kinds that also exist without a gate.
inline F32 Activate(ExpertdActivationKind kind, F32 x) {
  switch (kind) {
    case EXPERTD_GELU:
      return x * NormalCdf(x);
    case EXPERTD_GELU_TANH:  // (1 + tanh(a)) / 2 is sigmoid(2a).
      return x * Sigmoid(1.59576912f * Fma(0.044715f * x, x * x, x));
    case EXPERTD_RELU2:
      return Max(F32{}, x) * Max(F32{}, x);
    default:
      return x * Sigmoid(x);
  }
}

inline F32 SoftClamp(F32 x, float bound) { return bound * Tanh(x / bound); }

inline F32 ActivateGated(const ExpertdActivation& activation, F32 gate, F32 up) {
  const F32 limit = Splat(activation.limit);
  const F32 clamped_gate = Min(limit, gate);
  const F32 clamped_up = Min(limit, Max(-limit, up));
  switch (activation.kind) {
    case EXPERTD_SWIGLUOAI:
      return clamped_gate * Sigmoid(activation.alpha * clamped_gate) *
             (clamped_up + activation.beta);
    case EXPERTD_SWIGLUSTEP:
      return Min(limit, gate * Sigmoid(gate)) * clamped_up;
    case EXPERTD_SITU:
      return SoftClamp(gate, activation.beta) * Sigmoid(gate) *
             (activation.lambda > 0 ? SoftClamp(up, activation.lambda) : up);
    default:
      return Activate(activation.kind, clamped_gate) * clamped_up;
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_MOE_ACTIVATION_H_
