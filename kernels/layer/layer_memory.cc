#include "kernels/layer/layer_memory.h"

#include <cstring>

#include "kernels/abi/base/image.h"
#include "kernels/ops/tensor.h"

namespace expertd::layer {

std::array<ExpertdTensor*, 10> TensorsOf(ops::Layer& layer) {
  return {
      &layer.router,      &layer.router_bias,    &layer.routing.bias,  &layer.routing.expert_scale,
      &layer.shared_gate, &layer.zero,           &layer.shared_weight, &layer.latent_in,
      &layer.latent_out,  &layer.routing.tid2eid};
}

uint64_t BytesOf(const ExpertdTensor& dense) {
  return Present(dense) ? ops::ElementCount(dense) * ElementBytes(dense.dtype) : 0;
}

void PlaceTensors(ops::Layer& layer, BumpAllocator& memory) {
  for (ExpertdTensor* const tensor : TensorsOf(layer)) {
    if (Present(*tensor)) tensor->data = memory.Take<char>(BytesOf(*tensor));
  }
}

LayerMemory LayOutLayer(ops::Layer& layer, void* base) {
  BumpAllocator memory(base);
  const auto take = [&](const ExpertdExpertsSpec& spec) {
    return memory.Take<char>(spec.experts * ImageBytes(spec));
  };
  LayerMemory parts = {};
  if (!layer.routed.cached) parts.routed = take(layer.routed.spec);
  if (layer.shared.spec.experts != 0) parts.shared = take(layer.shared.spec);
  PlaceTensors(layer, memory);
  parts.bytes = memory.bytes();
  return parts;
}

std::string DescribeLayer(ops::Layer layer) {
  for (ExpertdTensor* const tensor : TensorsOf(layer)) tensor->data = nullptr;
  layer.routed.handle = layer.shared.handle = nullptr;
  return {reinterpret_cast<const char*>(&layer), sizeof layer};
}

std::optional<ops::Layer> ReadLayerDescription(absl::string_view description) {
  ops::Layer layer;
  if (description.size() != sizeof layer) return std::nullopt;
  std::memcpy(&layer, description.data(), sizeof layer);
  return layer;
}

}  // namespace expertd::layer
