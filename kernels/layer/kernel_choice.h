// Choosing among a module's kernels for an op.

#ifndef EXPERTD_KERNELS_LAYER_KERNEL_CHOICE_H_
#define EXPERTD_KERNELS_LAYER_KERNEL_CHOICE_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/abi/module.h"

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
