// The activations of kernels/abi/base/experts.h, for a GEMM's epilogue.
//
// An epilogue is unrolled a hundredfold, so a switch over the kinds would swamp the
// instruction cache. All but two are therefore one branch-free formula,
//
//   min(g' * f(g'), cap) * (u' + shift),  f(g) = sigmoid(a * g + b * g^3) or max(g, 0)
//
// and erf-GELU and SITU are a call.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_ACTIVATION_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_ACTIVATION_H_

#include <cmath>

#include "kernels/abi/base/experts.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

class Activation {
 public:
  explicit Activation(const ExpertdActivation& spec, bool gated)
      : spec_(spec), gate_limit_(gated ? spec.limit : INFINITY), up_limit_(gate_limit_) {
    if (spec.kind == EXPERTD_GELU_TANH) {
      // (1 + tanh(v)) / 2 is sigmoid(2v).
      linear_ *= 2 * std::sqrt(2 / static_cast<float>(M_PI));
      cubic_ = linear_ * 0.044715f;
    } else if (spec.kind == EXPERTD_SWIGLUOAI) {
      linear_ *= spec.alpha;
      shift_ = spec.beta;
    } else if (spec.kind == EXPERTD_SWIGLUSTEP) {
      gate_limit_ = INFINITY;
      cap_ = spec.limit;
    }
  }

  // Whether the formula covers this kind.
  EXPERTD_HOST_DEVICE bool is_common() const {
    return spec_.kind != EXPERTD_GELU && spec_.kind != EXPERTD_SITU;
  }

  // Whether Silu gives what Common does, in half the instructions.
  EXPERTD_HOST_DEVICE bool is_silu() const {
    return spec_.kind == EXPERTD_SILU && up_limit_ == INFINITY;
  }
  template <typename Wave>
  EXPERTD_DEVICE float Silu(float gate, float up) const {
    return gate * Wave::Reciprocal(1 + Wave::Exp2(gate * linear_)) * up;
  }

  // Experts without a gate pass their value as `gate`, and 1 as `up`.
  template <typename Wave>
  EXPERTD_DEVICE float Common(float gate, float up) const {
    const float g = AtMost(gate, gate_limit_);
    const float sigmoid = Wave::Reciprocal(1 + Wave::Exp2(g * (linear_ + cubic_ * g * g)));
    const float factor = spec_.kind == EXPERTD_RELU2 ? fmaxf(g, 0) : sigmoid;
    return AtMost(g * factor, cap_) * (ClampUp(up) + shift_);
  }

  EXPERTD_DEVICE float Rare(float gate, float up) const {
    if (spec_.kind == EXPERTD_GELU) return ErfGelu(AtMost(gate, gate_limit_)) * ClampUp(up);
    return Situ(gate, up, spec_.beta, spec_.lambda);
  }

 private:
  // Unlike fminf, these keep a NaN.
  EXPERTD_DEVICE static float AtMost(float value, float limit) {
    return value > limit ? limit : value;
  }
  EXPERTD_DEVICE float ClampUp(float up) const {
    return fabsf(up) > up_limit_ ? copysignf(up_limit_, up) : up;
  }

  EXPERTD_DEVICE_CALL static float ErfGelu(float g) {
    return 0.5f * g * (1 + erff(g * static_cast<float>(M_SQRT1_2)));
  }
  EXPERTD_DEVICE_CALL static float Situ(float g, float u, float beta, float lambda) {
    return beta * tanhf(g / beta) / (1 + expf(-g)) * (lambda > 0 ? lambda * tanhf(u / lambda) : u);
  }

  ExpertdActivation spec_;
  float gate_limit_;
  float up_limit_;
  float linear_ = -static_cast<float>(M_LOG2E);  // a and b, scaled for Exp2.
  float cubic_ = 0;
  float cap_ = INFINITY;
  float shift_ = 0;
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_ACTIVATION_H_
