// Which of FusedMoe's kernels is fastest for a call's size. What each kernel can run is in
// fused_moe.cu. Nothing here affects whether a result is right.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_PREFERENCE_H_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_PREFERENCE_H_

#include <cstdint>

#include "kernels/abi/base/weight_formats.h"

namespace expertd::cuda {

// In the module's order: a call takes the first that can run it and is preferred.
enum class MoeKernel {
  kSliced,
  kGemv,
  kThinMma,
  kNarrowMma,
  kWgmma,
  kFp8Wgmma,
  kTallWgmma,
  kWideningWgmma,
  kWideMma,
};

struct MoeCallSize {
  const FormatTraits& format;
  int64_t tokens;
  int64_t slots;    // Tokens times K.
  int64_t experts;  // That the slots choose among, stored here or not.
  int64_t slices;   // The blocks of work that sliced_moe.cu would make.
  int multiprocessors;
};

// The kernels without a plan read an expert once for each slot that picks it. So sharing must be
// rare, and the more so the larger the weights.
constexpr bool SeldomSharesExperts(const MoeCallSize& call) {
  return call.tokens == 1 || (call.format.bits == 4 ? 4 : 8) * call.slots <= call.experts;
}

// Slices need about a quarter of the SMs to read at the memory's rate, and half to widen at it.
constexpr bool SlicesFillDevice(const MoeCallSize& call) {
  return 10 * (call.format.quantised() ? 2 : 4) * call.slices >= 9 * call.multiprocessors;
}

// For a call that `kernel` can run: false if a later kernel is faster.
constexpr bool IsPreferred(MoeKernel kernel, const MoeCallSize& call) {
  switch (kernel) {
    case MoeKernel::kSliced:
      return SeldomSharesExperts(call) && SlicesFillDevice(call);
    case MoeKernel::kGemv:
      return SeldomSharesExperts(call);
    // Up to half a tile an expert on average. With more, many experts would need a second tile,
    // and so a second pass over their weights.
    case MoeKernel::kThinMma:
      return call.slots <= 8 * call.experts;
    case MoeKernel::kNarrowMma:
      return call.slots <= 16 * call.experts;
    // With fewer tokens reading the weights is the bound, and quantising would only cost accuracy.
    case MoeKernel::kFp8Wgmma:
      return call.slots >= 32 * call.experts;
    // Once an expert's tokens no longer fit one tile of kWideningWgmma.
    case MoeKernel::kTallWgmma:
      return call.slots > 128 * call.experts;
    case MoeKernel::kWgmma:
    case MoeKernel::kWideningWgmma:
    case MoeKernel::kWideMma:
      break;
  }
  return true;
}

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_PREFERENCE_H_
