// The mma.sync GEMM for 4-bit experts with a token or two each. Its small stages let many blocks
// share an SM, which hides the widening and evens out so short a grid.

#include "kernels/gpu/cuda/moe/gemm/grouped_gemm_mma.cuh"

namespace expertd::cuda {

template <typename W>
using Thin = MmaShape<W, kThinMmaRows, 1, 3, 8>;

void LaunchThinMma(Launcher& launcher, const GroupedGemm& gemm) {
  WithWeights(gemm.dtype, gemm.matrix.format, [&]<typename W>(W) {
    if constexpr (W::kUnits == 1) LaunchMma<Thin<W>>(launcher, gemm);
  });
}

}  // namespace expertd::cuda
