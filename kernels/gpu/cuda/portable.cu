// The ops that run portable kernels alone.

#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/kernels.h"

namespace expertd::cuda {
namespace {

struct Lists {
  template <typename... Kernels>
  static const ExpertdKernel* const* List() {
    return KernelList<Kernels...>();
  }
};

}  // namespace

const ExpertdKernel* const* PlainKernels(ExpertdOp op) { return portable::PlainKernels<Lists>(op); }

}  // namespace expertd::cuda
