// The mma.sync GEMM for experts with few tokens, which is bound by reading weights. Plain
// weights want a deep ring; quantised ones want more blocks, to hide the widening.

#include "kernels/gpu/cuda/moe/gemm/grouped_gemm_mma.cuh"

namespace expertd::cuda {

template <typename W>
using Narrow = MmaShape<W, kNarrowMmaRows, 1, W::kUnits == 1 ? 5 : 4, W::kPlain ? 2 : 4>;

void LaunchNarrowMma(Launcher& launcher, const GroupedGemm& gemm) {
  WithWeights(gemm.dtype, gemm.matrix.format,
              [&]<typename W>(W) { LaunchMma<Narrow<W>>(launcher, gemm); });
}

}  // namespace expertd::cuda
