// The host's side of packed_matrix.h: a matrix's sizes, and the repacking of one panel.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_PANEL_IMAGE_H_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_PANEL_IMAGE_H_

#include <array>
#include <vector>

#include "kernels/gpu/cuda/moe/packed_matrix.h"

namespace expertd::cuda {

// Takes the room for one matrix of every expert from `memory`.
PackedMatrix LayOutMatrix(const ExpertdExpertsSpec& spec, int64_t outputs, int64_t columns,
                          bool gated, BumpAllocator& memory);

struct PanelImage {
  std::vector<char> weights;
  std::vector<char> scales;
  std::array<float, kPanelRows> bias;
};

// `sources` is the gate and up matrices, or one matrix twice.
void PackPanel(const ExpertdExpertsSpec& spec, const PackedMatrix& matrix,
               const ExpertdMatrixSource (&sources)[2], int panel, PanelImage& image);

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_PANEL_IMAGE_H_
