// Experts' device memory, which is filled a panel at a time.

#include "kernels/gpu/cuda/moe/experts.h"

#include <cstring>
#include <memory>
#include <vector>

#include "kernels/gpu/cuda/moe/panel_image.h"
#include "kernels/gpu/runtime/runtime.h"

namespace expertd::cuda {
namespace {

// Points the matrices into `experts.memory`, and returns its size.
uint64_t LayOut(ExpertdExperts& experts) {
  const ExpertdExpertsSpec& spec = experts.spec;
  BumpAllocator memory(experts.memory);
  experts.gate_up = LayOutMatrix(spec, spec.intermediate, spec.hidden, spec.gated, memory);
  experts.down = LayOutMatrix(spec, spec.hidden, spec.intermediate, /*gated=*/false, memory);
  return memory.bytes();
}

ExpertdCode CreateExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec,
                          ExpertdExperts** created, uint64_t* bytes, ExpertdError* error) {
  auto experts = std::make_unique<ExpertdExperts>(
      ExpertdExperts{.device_index = device->index, .spec = *spec, .owns_memory = true});
  *bytes = LayOut(*experts);
  EXPERTD_CUDA_TRY(cudaSetDevice(device->index));
  EXPERTD_CUDA_TRY(cudaMalloc(&experts->memory, *bytes));
  LayOut(*experts);
  *created = experts.release();
  return EXPERTD_OK;
}

ExpertdCode PlaceExperts(ExpertdDevice* device, const ExpertdExpertsSpec* spec, void* memory,
                         ExpertdExperts** placed, ExpertdError* /*error*/) {
  *placed = new ExpertdExperts{.device_index = device->index, .spec = *spec, .memory = memory};
  LayOut(**placed);
  return EXPERTD_OK;
}

// Packs an expert, and calls `transfer(place on the device, image, bytes)` for each piece of it.
// That may enqueue a copy from the image on the thread's stream.
template <typename Transfer>
ExpertdCode ForEachPiece(const ExpertdExperts& experts, int expert,
                         const ExpertdExpertSource& source, Transfer transfer,
                         ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(experts.device_index));
  const auto& [gate, up, down] = source;
  const struct {
    const PackedMatrix& matrix;
    ExpertdMatrixSource sources[2];
  } matrices[] = {{experts.gate_up, {experts.spec.gated ? gate : up, up}},
                  {experts.down, {down, down}}};
  const auto piece = [&](void* place, const auto& image) {
    return transfer(place, image.data(), image.size() * sizeof image[0]);
  };
  for (const auto& [matrix, sources] : matrices) {
    PanelImage image;
    for (int panel = 0; panel < matrix.panels; ++panel) {
      PackPanel(experts.spec, matrix, sources, panel, image);
      EXPERTD_CUDA_TRY(piece(matrix.Panel(expert, panel), image.weights));
      if (matrix.scales != nullptr) {
        EXPERTD_CUDA_TRY(piece(matrix.Record(expert, panel, 0), image.scales));
      }
      if (matrix.bias != nullptr) {
        EXPERTD_CUDA_TRY(
            piece(matrix.bias + matrix.PanelIndex(expert, panel) * kPanelRows, image.bias));
      }
      EXPERTD_CUDA_TRY(cudaStreamSynchronize(cudaStreamPerThread));
    }
  }
  return EXPERTD_OK;
}

ExpertdCode StoreExpert(ExpertdExperts* experts, int64_t index, const ExpertdExpertSource* source,
                        ExpertdError* error) {
  const auto upload = [](void* place, const void* image, size_t bytes) {
    return cudaMemcpyAsync(place, image, bytes, cudaMemcpyHostToDevice, cudaStreamPerThread);
  };
  return ForEachPiece(*experts, index, *source, upload, error);
}

ExpertdCode CompareExpert(ExpertdExperts* experts, int64_t index, const ExpertdExpertSource* source,
                          int32_t* same, ExpertdError* error) {
  *same = 1;
  std::vector<char> held;
  const auto compare = [&](const void* place, const void* image, size_t bytes) {
    if (held.size() < bytes) held.resize(bytes);
    cudaError_t result =
        cudaMemcpyAsync(held.data(), place, bytes, cudaMemcpyDeviceToHost, cudaStreamPerThread);
    if (result == cudaSuccess) result = cudaStreamSynchronize(cudaStreamPerThread);
    if (std::memcmp(held.data(), image, bytes) != 0) *same = 0;
    return result;
  };
  return ForEachPiece(*experts, index, *source, compare, error);
}

void DestroyExperts(ExpertdExperts* experts) {
  if (experts->owns_memory) {
    cudaSetDevice(experts->device_index);
    cudaFree(experts->memory);
  }
  delete experts;
}

}  // namespace

void AddExpertsFunctions(ExpertdModule& module) {
  module.create_experts = CreateExperts;
  module.store_expert = StoreExpert;
  module.destroy_experts = DestroyExperts;
  module.experts_memory = [](ExpertdExperts* experts) { return experts->memory; };
}

void AddExpertsFunctions(ExpertdSharing& sharing) {
  sharing.experts_bytes = [](const ExpertdExpertsSpec* spec) {
    ExpertdExperts unplaced{.spec = *spec};
    return LayOut(unplaced);
  };
  sharing.place_experts = PlaceExperts;
  sharing.compare_expert = CompareExpert;
}

}  // namespace expertd::cuda
