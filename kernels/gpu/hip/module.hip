// The HIP module's table. All its kernels are in one file, since every target reads the headers
// anew.

#include "expertd_abi_hash.h"
#include "kernels/abi/module.h"
#include "kernels/gpu/common/kernel_table.h"
#include "kernels/gpu/hip/launcher.h"
#include "kernels/gpu/hip/matrix_units.h"

const ExpertdModule& expertd::gpu::ThisModule() {
  static const ExpertdModule module = [] {
    ExpertdModule table{
        .abi_hash = EXPERTD_ABI_HASH,
        .name = "hip",
        .kernels = KernelTable<hip::Target, hip::Mfma, hip::Wmma>::Of,
    };
    cuda::AddDeviceFunctions(table);
    cuda::AddMemoryFunctions(table);
    cuda::AddStreamFunctions(table);
    AddExpertsFunctions(table);
    return table;
  }();
  return module;
}

const ExpertdModule* ExpertdGetModule() { return &expertd::gpu::ThisModule(); }
