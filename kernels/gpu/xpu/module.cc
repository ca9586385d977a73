// The XPU module's table. All its kernels are in one file, because SYCL's headers are slow to
// compile. They run at 16 lanes, which every Intel GPU has and joint_matrix needs.

#include "kernels/abi/module.h"

#include "kernels/gpu/common/kernel_table.h"
#include "kernels/gpu/xpu/joint_matrix.h"
#include "kernels/gpu/xpu/launcher.h"

namespace expertd::xpu {
namespace {

ExpertdCode Open(int32_t index, const ExpertdDeviceOptions* /*options*/, ExpertdDevice** opened,
                 ExpertdError* error) {
  return Guarded("opening the device", error, [&] {
    const char* const unit = HasJointMatrix(index) ? JointMatrix::kName : "";
    return OpenDevice(index, {JointMatrix::kWidth, unit}, opened, error);
  });
}

}  // namespace
}  // namespace expertd::xpu

const ExpertdModule& expertd::gpu::ThisModule() {
  static const ExpertdModule module = [] {
    ExpertdModule table = xpu::MakeModule("xpu");
    table.count_devices = xpu::CountDevices;
    table.open_device = xpu::Open;
    table.kernels = KernelTable<xpu::Target<xpu::JointMatrix::kWidth>, xpu::JointMatrix>::Of;
    return table;
  }();
  return module;
}

const ExpertdModule* ExpertdGetModule() { return &expertd::gpu::ThisModule(); }
