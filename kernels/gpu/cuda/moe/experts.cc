// Experts' device memory, which is filled a panel at a time.

#include "kernels/gpu/cuda/moe/experts.h"

#include <memory>

#include "kernels/gpu/cuda/moe/panel_image.h"
#include "kernels/gpu/runtime/runtime.h"

namespace expertd::cuda {
namespace {

int RecordBytes(const ExpertdExpertsSpec& spec) {
  const int row_bytes = ElementBytes(ScaleDType(spec)) + (spec.zero_points ? 1 : 0);
  // With blocks, all quads share one entry: a panel's gate rows lie in one block, as do its up
  // rows.
  return (spec.group_rows > 1 ? 4 : kPanelRows) * row_bytes;
}

PackedMatrix LayOut(const ExpertdExpertsSpec& spec, int64_t outputs, int64_t columns, bool gated,
                    BumpAllocator& memory) {
  const FormatTraits& format = FormatTraitsOf(spec.format);
  PackedMatrix matrix{
      .layout = *LayoutOf(format),
      .panels = static_cast<int32_t>(CeilDiv(gated ? 2 * outputs : outputs, kPanelRows)),
      .steps = static_cast<int32_t>(CeilDiv(columns, kStepColumns)),
      .columns = static_cast<int32_t>(columns),
      .gated = gated,
      .zero_points = spec.zero_points != 0,
  };
  const int64_t panels = spec.experts * matrix.panels;
  matrix.weights = memory.Take<char>(panels * matrix.steps * StepBytes(matrix.layout));
  if (format.quantised()) {
    const int64_t width = spec.group_columns;
    matrix.groups = width > 0 ? CeilDiv(matrix.steps * kStepColumns, width) : 1;
    matrix.group_inverse = width > 0 ? CeilDiv(int64_t{1} << 31, width / (kStepColumns / 2)) : 0;
    matrix.record_bytes = RecordBytes(spec);
    matrix.scales = memory.Take<char>(panels * matrix.groups * matrix.record_bytes);
  }
  if (spec.biased) matrix.bias = memory.Take<float>(panels * kPanelRows);
  return matrix;
}

// Points the matrices into `experts.memory`, and returns its size.
uint64_t LayOut(ExpertdExperts& experts) {
  const ExpertdExpertsSpec& spec = experts.spec;
  BumpAllocator memory(experts.memory);
  experts.gate_up = LayOut(spec, spec.intermediate, spec.hidden, spec.gated, memory);
  experts.down = LayOut(spec, spec.hidden, spec.intermediate, /*gated=*/false, memory);
  return memory.bytes();
}

ExpertdCode CreateExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec,
                          ExpertdExperts** created, uint64_t* bytes, ExpertdError* error) {
  auto experts = std::make_unique<ExpertdExperts>(
      ExpertdExperts{.device_index = device->index, .spec = *spec});
  *bytes = LayOut(*experts);
  EXPERTD_CUDA_TRY(cudaSetDevice(device->index));
  EXPERTD_CUDA_TRY(cudaMalloc(&experts->memory, *bytes));
  LayOut(*experts);
  *created = experts.release();
  return EXPERTD_OK;
}

ExpertdCode StoreMatrix(const ExpertdExpertsSpec& spec, const PackedMatrix& matrix, int expert,
                        const MatrixSource (&sources)[2], ExpertdError* error) {
  const auto upload = [](void* to, const auto& from) {
    return cudaMemcpyAsync(to, from.data(), from.size() * sizeof from[0], cudaMemcpyHostToDevice,
                           cudaStreamPerThread);
  };
  PanelImage image;
  for (int panel = 0; panel < matrix.panels; ++panel) {
    PackPanel(spec, matrix, sources, panel, image);
    EXPERTD_CUDA_TRY(upload(matrix.Panel(expert, panel), image.weights));
    if (matrix.scales != nullptr) {
      EXPERTD_CUDA_TRY(upload(matrix.Record(expert, panel, 0), image.scales));
    }
    if (matrix.bias != nullptr) {
      EXPERTD_CUDA_TRY(
          upload(matrix.bias + matrix.PanelIndex(expert, panel) * kPanelRows, image.bias));
    }
    EXPERTD_CUDA_TRY(cudaStreamSynchronize(cudaStreamPerThread));
  }
  return EXPERTD_OK;
}

ExpertdCode StoreExpert(ExpertdExperts* experts, int64_t index, const ExpertdExpertSource* source,
                        ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(experts->device_index));
  const MatrixSource gate{source->gate, source->gate_bias, source->gate_scales, source->gate_zeros};
  const MatrixSource up{source->up, source->up_bias, source->up_scales, source->up_zeros};
  const MatrixSource down{source->down, source->down_bias, source->down_scales, source->down_zeros};
  const ExpertdExpertsSpec& spec = experts->spec;
  const ExpertdCode code =
      StoreMatrix(spec, experts->gate_up, index, {spec.gated ? gate : up, up}, error);
  return code != EXPERTD_OK ? code : StoreMatrix(spec, experts->down, index, {down, down}, error);
}

void DestroyExperts(ExpertdExperts* experts) {
  cudaSetDevice(experts->device_index);
  cudaFree(experts->memory);
  delete experts;
}

}  // namespace

void AddExpertsFunctions(ExpertdModule& module) {
  module.create_experts = CreateExperts;
  module.store_expert = StoreExpert;
  module.destroy_experts = DestroyExperts;
  module.experts_memory = [](ExpertdExperts* experts) { return experts->memory; };
}

}  // namespace expertd::cuda
