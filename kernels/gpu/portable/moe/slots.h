// Visiting a [T, K] tensor by flat slot, t * K + k.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_MOE_SLOTS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_MOE_SLOTS_H_

#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

// The tensor's first two dimensions are [T, K].
EXPERTD_HOST_DEVICE constexpr int32_t SlotCount(const ExpertdTensor& tensor) {
  return tensor.shape[0] * tensor.shape[1];
}

// The slot's offset in the tensor, in elements.
EXPERTD_DEVICE int64_t SlotOffset(const ExpertdTensor& tensor, int32_t slot) {
  const int32_t k = tensor.shape[1];
  return slot / k * tensor.strides[0] + slot % k * (tensor.rank > 2 ? tensor.strides[1] : 1);
}

EXPERTD_DEVICE int64_t LoadSlotIndex(const ExpertdTensor& indices, int32_t slot) {
  return LoadIndex(indices.data, indices.dtype, SlotOffset(indices, slot));
}

// What the sorting ops know of a slot's expert.
struct SlotExpert {
  int32_t global = -1;  // -1 if the id is out of range, or its entry in the map is.
  int32_t local = -1;   // -1 also if the expert lives elsewhere.
};

// Reports an id outside [-1, num_experts), unless the call drops such ids, and an entry of the map
// outside [-1, local_experts).
template <typename Wave, typename Args>
EXPERTD_DEVICE SlotExpert ExpertOfSlot(const Wave& wave, const Args& args, int64_t local_experts,
                                       int32_t slot) {
  const int64_t id = LoadSlotIndex(args.topk_ids, slot);
  if (id < 0 || id >= args.num_experts) {
    if (id != -1 && !args.drop_invalid_ids) {
      Report(wave, args.status, {EXPERTD_INDEX_TOPK_IDS, slot, id});
    }
    return {};
  }
  const int64_t local =
      Present(args.expert_map) ? LoadIndex(args.expert_map.data, EXPERTD_I32, id) : id;
  if (local < -1 || local >= local_experts) {
    Report(wave, args.status, {EXPERTD_INDEX_EXPERT_MAP, id, local});
    return {};
  }
  return {static_cast<int32_t>(id), static_cast<int32_t>(local)};
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_MOE_SLOTS_H_
