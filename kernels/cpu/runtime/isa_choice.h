// Which instruction set does what on a device, and why each better one does not.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_ISA_CHOICE_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_ISA_CHOICE_H_

#include <array>
#include <string>
#include <string_view>

#include "kernels/abi/base/experts.h"
#include "kernels/cpu/runtime/isa.h"

namespace expertd::cpu {

// What `isa` has for these activations, and for these experts, or null.
const PanelKernels* KernelsFor(const Isa& isa, ExpertdDType activations);
const PanelKernel* FindKernel(const Isa& isa, const ExpertdExpertsSpec& spec);

// Whether `max_isa` is null or names an instruction set.
ExpertdCode CheckIsaName(const char* max_isa, ExpertdError* error);

class IsaChoice {
 public:
  // Chooses among the sets that this processor has, up to `max_isa` unless that is null.
  explicit IsaChoice(const char* max_isa);

  const Isa& Best() const;
  const Isa& ForOtherOps() const;
  const Isa& ForExperts(const ExpertdExpertsSpec& spec) const;
  // For images. Null if no usable set has one.
  const GemvKernel* Gemv(const ExpertdExpertsSpec& spec) const;

  // Why the device cannot use `isa` at all, or nothing.
  const std::string& Refusal(const Isa& isa) const;

  // Empty, unless the processor has a set that gave wrong results.
  std::string_view fault() const { return fault_; }

 private:
  std::string_view fault_;
  std::array<std::string, kIsas.size()> refusals_;
};

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_ISA_CHOICE_H_
