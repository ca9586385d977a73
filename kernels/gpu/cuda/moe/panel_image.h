// Repacking one panel on the host, into the layout of packed_matrix.h.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_PANEL_IMAGE_H_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_PANEL_IMAGE_H_

#include <array>
#include <vector>

#include "kernels/gpu/cuda/moe/packed_matrix.h"

namespace expertd::cuda {

// One matrix of an ExpertdExpertSource.
struct MatrixSource {
  const ExpertdTensor& weight;
  const ExpertdTensor& bias;
  const ExpertdTensor& scales;
  const ExpertdTensor& zeros;
};

struct PanelImage {
  std::vector<char> weights;
  std::vector<char> scales;
  std::array<float, kPanelRows> bias;
};

// `sources` is the gate and up matrices, or one matrix twice.
void PackPanel(const ExpertdExpertsSpec& spec, const PackedMatrix& matrix,
               const MatrixSource (&sources)[2], int panel, PanelImage& image);

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_PANEL_IMAGE_H_
