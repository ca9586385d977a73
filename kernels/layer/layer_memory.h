// A layer in one allocation, which the daemon fills and frontends map. Both find its parts here.

#ifndef EXPERTD_KERNELS_LAYER_LAYER_MEMORY_H_
#define EXPERTD_KERNELS_LAYER_LAYER_MEMORY_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "kernels/layer/moe_layer.h"

namespace expertd::layer {

// All but its experts. They are dense, and some may be absent.
std::array<ExpertdTensor*, 10> TensorsOf(ops::Layer& layer);
uint64_t BytesOf(const ExpertdTensor& dense);

// Points those tensors into `memory`.
void PlaceTensors(ops::Layer& layer, BumpAllocator& memory);

struct LayerMemory {
  void* routed;  // Null if they are cached.
  void* shared;  // Null without shared experts.
  uint64_t bytes;
};

// Places the experts' images from `base` on, and the tensors after them. Over a null base it only
// counts.
LayerMemory LayOutLayer(ops::Layer& layer, void* base);

// The layer's shapes and options, without its addresses. Only a program with the same
// EXPERTD_ABI_HASH can read them.
std::string DescribeLayer(ops::Layer layer);
std::optional<ops::Layer> ReadLayerDescription(absl::string_view description);

}  // namespace expertd::layer

#endif  // EXPERTD_KERNELS_LAYER_LAYER_MEMORY_H_
