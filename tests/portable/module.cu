// A test-only module: the CUDA module's runtime, with the portable kernels in place of the tuned
// ones. It runs on a real GPU what the HIP and XPU modules are made of.

#include "expertd_abi_hash.h"
#include "kernels/abi/module.h"
#include "kernels/gpu/common/kernel_table.h"
#include "kernels/gpu/cuda/launcher.cuh"

namespace expertd::gpu {
namespace {

struct Target {
  template <typename Work>
  static ExpertdCode Dispatch(ExpertdStream& stream, const char* name, ExpertdError* error,
                              const Work& work) {
    cuda::Launcher launcher(stream);
    work(launcher);
    return cuda::Translate(launcher.result(), name, error);
  }
};

}  // namespace

const Traits& TraitsOf(const ExpertdDevice& /*device*/) {
  static const Traits traits = {.width = cuda::Wave::kWidth};
  return traits;
}

const ExpertdModule& ThisModule() {
  static const ExpertdModule module = [] {
    ExpertdModule table{
        .abi_hash = EXPERTD_ABI_HASH,
        .name = "portable",
        .kernels = KernelTable<Target>::Of,
    };
    cuda::AddDeviceFunctions(table);
    cuda::AddMemoryFunctions(table);
    cuda::AddStreamFunctions(table);
    AddExpertsFunctions(table);
    return table;
  }();
  return module;
}

}  // namespace expertd::gpu

const ExpertdModule* ExpertdGetModule() { return &expertd::gpu::ThisModule(); }
