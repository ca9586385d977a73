// A test-only module: the XPU module's runtime, with the kernels at the widths of other GPUs.

#include "kernels/abi/module.h"

#include <iterator>
#include <vector>

#include "kernels/gpu/common/kernel_table.h"
#include "kernels/gpu/portable/indexer/logits_fp8_mma.h"
#include "kernels/gpu/portable/indexer/logits_mma.h"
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

using Table = gpu::KernelTable<xpu::Target<32, 64>, WmmaModel, MfmaModel, MisreadModel>;

// The CUDA module's scorers on mma.sync. They share the 32-lane device that models WMMA.
struct LogitsOnMmaModel : portable::Fp8PagedMqaLogitsWith<portable::MmaScorer<MmaModel>> {
  using MatrixUnit = WmmaModel;
  static constexpr char kName[] = "model.fp8_paged_mqa_logits.half_mma";
};

struct Fp8LogitsOnMmaModel : portable::Fp8PagedMqaLogitsWith<portable::Fp8MmaScorer<MmaModel>> {
  using MatrixUnit = WmmaModel;
  static constexpr char kName[] = "model.fp8_paged_mqa_logits.fp8_mma";
};

const ExpertdKernel* const* Kernels(ExpertdOp op) {
  static const std::vector<const ExpertdKernel*> paged_logits = [] {
    std::vector<const ExpertdKernel*> list = {*Table::List<LogitsOnMmaModel>(),
                                              *Table::List<Fp8LogitsOnMmaModel>()};
    for (auto* next = Table::Of(EXPERTD_OP_FP8_PAGED_MQA_LOGITS); list.back() != nullptr; ++next) {
      list.push_back(*next);
    }
    return list;
  }();
  return op == EXPERTD_OP_FP8_PAGED_MQA_LOGITS ? paged_logits.data() : Table::Of(op);
}

}  // namespace
}  // namespace expertd::lanes

const ExpertdModule& expertd::gpu::ThisModule() {
  static const ExpertdModule module = [] {
    ExpertdModule table = xpu::MakeModule("lanes");
    table.count_devices = lanes::CountDevices;
    table.open_device = lanes::OpenDevice;
    table.kernels = lanes::Kernels;
    return table;
  }();
  return module;
}

const ExpertdModule* ExpertdGetModule() { return &expertd::gpu::ThisModule(); }
