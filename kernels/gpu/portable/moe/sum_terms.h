// The first step of MoeSum and MoeUnpermute: a thread range-checks each slot into the
// term that WeightedSum reads.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_SUM_TERMS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_SUM_TERMS_H_

#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/moe/weighted_sum.h"

namespace expertd::portable {

inline constexpr int64_t kLeftOut = -1;  // As a term's offset.

// A `Source` offers SumTerm Term(const Wave&, int32_t slot) const.
template <typename Source>
struct SumTermsBody {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  Source source;
  int32_t slots;
  SumTerm* terms;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int32_t slot = wave.block() * kThreads + wave.thread();
    if (slot < slots) terms[slot] = source.Term(wave, slot);
  }
};

// Returns the terms, which take up `scratch`.
template <typename Launcher, typename Source>
const SumTerm* CheckTerms(Launcher& launcher, const Source& source, int32_t slots, void* scratch) {
  const SumTermsBody<Source> body{source, slots, static_cast<SumTerm*>(scratch)};
  launcher.Run(CeilDiv(slots, body.kThreads), body);
  return body.terms;
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_SUM_TERMS_H_
