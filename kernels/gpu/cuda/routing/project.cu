#include "kernels/gpu/cuda/routing/project.cuh"

#include "kernels/gpu/cuda/kernels.h"

namespace expertd::cuda {
namespace {

struct ProjectKernel {
  using Args = ExpertdProjectArgs;
  static constexpr char kName[] = "cuda.project.mma";

  static ExpertdCode Supports(const Args& args, ExpertdError* reason) {
    return SupportsOnTensorCores(args, reason);
  }

  template <typename Body>
  static int64_t Blocks(const Args& args) {
    return CeilDiv(args.out.shape[0], Body::kTokens) * CeilDiv(args.out.shape[1], Body::kOutputs);
  }

  template <ExpertdDType kDType>
  static void LaunchAs(Launcher& launcher, const Args& args) {
    using Large = ProjectBody<kDType, 4, 4, true>;
    using Small = ProjectBody<kDType, 1, 1, true>;
    using Unaligned = ProjectBody<kDType, 1, 1, false>;
    if (!HasAlignedRows(args)) {
      launcher.Run(Blocks<Unaligned>(args), Unaligned{args});
    } else if (Blocks<Large>(args) * 4 >= launcher.compute_units()) {
      launcher.Run(Blocks<Large>(args), Large{args});
    } else {
      launcher.Run(Blocks<Small>(args), Small{args});
    }
  }

  static void Launch(Launcher& launcher, const Args& args, void* /*scratch*/) {
    if (args.x.dtype == EXPERTD_BF16) {
      LaunchAs<EXPERTD_BF16>(launcher, args);
    } else {
      LaunchAs<EXPERTD_F16>(launcher, args);
    }
  }
};

}  // namespace

void LaunchProject(Launcher& launcher, const ExpertdProjectArgs& args) {
  ProjectKernel::Launch(launcher, args, nullptr);
}

const ExpertdKernel* const* ProjectKernels() {
  return KernelList<ProjectKernel, portable::ProjectKernel>();
}

}  // namespace expertd::cuda
