// Choosing among a module's kernels for an op.

#ifndef EXPERTD_KERNELS_LAYER_KERNEL_CHOICE_H_
#define EXPERTD_KERNELS_LAYER_KERNEL_CHOICE_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/abi/module.h"
#include "kernels/ops/experts.h"

namespace expertd::layer {

// Of the kernels that are `eligible`, the first that is preferred for `args`, or else the first.
// Null if none is eligible.
template <typename Eligible>
const ExpertdKernel* PickKernel(const ExpertdKernel* const* kernels, const ExpertdDevice* device,
                                const void* args, const Eligible& eligible) {
  const ExpertdKernel* first = nullptr;
  for (; kernels != nullptr && *kernels != nullptr; ++kernels) {
    const ExpertdKernel& kernel = **kernels;
    if (!eligible(kernel)) continue;
    if (kernel.preferred == nullptr || kernel.preferred(device, args)) return &kernel;
    if (first == nullptr) first = &kernel;
  }
  return first;
}

// The same among the kernels that `rounding` allows. `supports` says whether one takes `args`.
//
// Batch-invariant calls all keep to one merge class, whose kernels take calls of any size: that of
// a kernel which quantises activations if one may, and otherwise the first.
template <typename Supports>
const ExpertdKernel* PickKernel(const ExpertdKernel* const* kernels, const ExpertdDevice* device,
                                const void* args, ops::Rounding rounding,
                                const Supports& supports) {
  const auto allowed = [&](const ExpertdKernel& kernel) {
    return (kernel.quantises_activations == EXPERTD_QUANTISES_NOTHING ||
            kernel.quantises_activations == rounding.quantising) &&
           supports(kernel);
  };
  if (!rounding.batch_invariant) return PickKernel(kernels, device, args, allowed);
  uint8_t merge_class = 0;
  for (const auto* next = kernels; next != nullptr && *next != nullptr; ++next) {
    const ExpertdKernel& kernel = **next;
    if (kernel.merge_class != 0 && (merge_class == 0 || kernel.quantises_activations) &&
        allowed(kernel))
      merge_class = kernel.merge_class;
  }
  if (merge_class == 0) return nullptr;
  return PickKernel(kernels, device, args, [&](const ExpertdKernel& kernel) {
    return kernel.merge_class == merge_class && allowed(kernel);
  });
}

// For arguments that no kernel supports: each one's reason, after "; ".
inline std::string Refusals(const ExpertdKernel* const* kernels, const ExpertdDevice* device,
                            const void* args) {
  std::string text;
  for (ExpertdError reason; kernels != nullptr && *kernels != nullptr; ++kernels) {
    (*kernels)->supports(device, args, &reason);
    absl::StrAppend(&text, "; ", (*kernels)->name, ": ", reason.message);
  }
  return text;
}

}  // namespace expertd::layer

#endif  // EXPERTD_KERNELS_LAYER_KERNEL_CHOICE_H_
