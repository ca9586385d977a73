// A test-only module: the XPU module's runtime, with the kernels at the widths of other GPUs.

#include "kernels/abi/module.h"

#include <iterator>

#include "kernels/gpu/common/kernel_table.h"
#include "kernels/gpu/xpu/launcher.h"
#include "tests/lanes/matrix_models.h"

namespace expertd::lanes {
namespace {

// All are SYCL's first device.
constexpr std::pair<int, std::string_view> kDevices[] = {
    {32, ""}, {64, ""}, {32, WmmaModel::kName}, {64, MfmaModel::kName}, {32, MisreadModel::kName}};

ExpertdCode CountDevices(int32_t* count, ExpertdError* error) {
  const ExpertdCode code = xpu::CountDevices(count, error);
  if (code == EXPERTD_OK) *count = std::size(kDevices);
  return code;
}

ExpertdCode OpenDevice(int32_t index, const ExpertdDeviceOptions* /*options*/,
                       ExpertdDevice** opened, ExpertdError* error) {
  return xpu::OpenDevice(0, {kDevices[index].first, kDevices[index].second}, opened, error);
}

}  // namespace
}  // namespace expertd::lanes

const ExpertdModule& expertd::gpu::ThisModule() {
  static const ExpertdModule module = [] {
    ExpertdModule table = xpu::MakeModule("lanes");
    table.count_devices = lanes::CountDevices;
    table.open_device = lanes::OpenDevice;
    table.kernels = KernelTable<xpu::Target<32, 64>, lanes::WmmaModel, lanes::MfmaModel,
                                lanes::MisreadModel>::Of;
    return table;
  }();
  return module;
}

const ExpertdModule* ExpertdGetModule() { return &expertd::gpu::ThisModule(); }
