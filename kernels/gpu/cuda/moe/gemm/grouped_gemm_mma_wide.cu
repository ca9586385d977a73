// The mma.sync GEMM for experts with many tokens. Each warp has 64 x 64 results, the least
// at which shared memory keeps up with the tensor cores.

#include "kernels/gpu/cuda/moe/gemm/grouped_gemm_mma.cuh"

namespace expertd::cuda {

template <typename W>
using Wide = MmaShape<W, kWideMmaRows, 2, 3, 2>;

void LaunchWideMma(Launcher& launcher, const GroupedGemm& gemm) {
  WithWeights(gemm.dtype, gemm.matrix.format,
              [&]<typename W>(W) { LaunchMma<Wide<W>>(launcher, gemm); });
}

}  // namespace expertd::cuda
