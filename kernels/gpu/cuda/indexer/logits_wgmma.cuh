// The scorer (see kernels/gpu/portable/indexer/logits.h) for Hopper.

#ifndef EXPERTD_KERNELS_GPU_CUDA_INDEXER_LOGITS_WGMMA_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_INDEXER_LOGITS_WGMMA_CUH_

#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/indexer/logits_job.h"

namespace expertd::cuda {

struct WgmmaScorer {
  static constexpr int kGroupColumns = 512;  // Rows times heads, the latter padded.

  static int PaddedHeads(int64_t heads) { return heads <= 32 ? 32 : 64; }
  static int GroupRows(int64_t heads) { return kGroupColumns / PaddedHeads(heads); }

  static ExpertdCode Supports(ExpertdDType format, int64_t heads, int64_t dim,
                              ExpertdError* reason) {
    if (format == EXPERTD_F8_E4M3FN && heads <= 64 && dim == 128) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes e4m3fn and up to 64 heads of 128");
  }

  static void Launch(Launcher& launcher, const portable::LogitsJob& job);
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_INDEXER_LOGITS_WGMMA_CUH_
