// The CUDA module that lies beside this one, except that MoeSum's kernel is made to write to an
// address that is not mapped. The fault ends its process's context, so never run it under MPS.

#include <dlfcn.h>

#include <filesystem>

#include "kernels/abi/module.h"
#include "kernels/abi/ops/sort.h"

namespace {

const ExpertdModule& Cuda() {
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&Cuda), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("libexpertd_cuda.so");
  static void* const library = dlopen(path.c_str(), RTLD_NOW);
  return *reinterpret_cast<decltype(&ExpertdGetModule)>(dlsym(library, "ExpertdGetModule"))();
}

const ExpertdKernel* const* Kernels(ExpertdOp op) {
  static const ExpertdKernel sum = *Cuda().kernels(EXPERTD_OP_MOE_SUM)[0];
  static const ExpertdKernel stray = {
      "stray", sum.supports, sum.scratch_bytes,
      [](ExpertdStream* stream, const void* args, void* scratch, ExpertdError* error) {
        ExpertdMoeSumArgs spoilt = *static_cast<const ExpertdMoeSumArgs*>(args);
        spoilt.out.data = reinterpret_cast<void*>(4096);  // NOLINT(performance-no-int-to-ptr)
        return sum.launch(stream, &spoilt, scratch, error);
      }};
  static const ExpertdKernel* const list[] = {&stray, nullptr};
  return op == EXPERTD_OP_MOE_SUM ? list : Cuda().kernels(op);
}

}  // namespace

const ExpertdModule* ExpertdGetModule() {
  static const ExpertdModule module = [] {
    ExpertdModule table = Cuda();
    table.name = "stray";
    table.kernels = Kernels;
    return table;
  }();
  return &module;
}
