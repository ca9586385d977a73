// Addressing tensors, and reading the indices in them.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_TENSOR_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_TENSOR_H_

#include <atomic>
#include <bit>
#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/base/types.h"

namespace expertd::cpu {

template <typename T = char>
T* Row(const ExpertdTensor& tensor, int64_t row) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data) +
                              row * tensor.strides[0] * ElementBytes(tensor.dtype));
}

template <typename T>
T* Data(const ExpertdTensor& tensor) {
  return Present(tensor) ? static_cast<T*>(tensor.data) : nullptr;
}

inline int64_t IndexAt(const ExpertdTensor& tensor, int64_t i) {
  return LoadIndex(tensor.data, tensor.dtype, i);
}

inline int64_t IndexAt(const ExpertdTensor& tensor, int64_t row, int64_t column) {
  return IndexAt(tensor, row * tensor.strides[0] + column);
}

inline void Report(ExpertdStatusRecord* status, const BadIndex& bad) {
  if (status->failure_flag != UINT64_MAX)
    std::atomic_ref(*std::bit_cast<uint32_t*>(status->failure_flag)) = 1;
  for (int i = 0; i < 4; ++i) {
    const std::atomic_ref<uint64_t> word(status->words[i]);
    const uint64_t offer = StatusWord(bad, i);
    uint64_t seen = word.load();
    while (offer < seen && !word.compare_exchange_weak(seen, offer)) {
    }
  }
}

// expert_map[id], for an id within the map. An entry outside [-1, local_experts)
// is reported and read as -1.
inline int32_t MapExpert(const ExpertdTensor& expert_map, int64_t id, int64_t local_experts,
                         ExpertdStatusRecord* status) {
  const int64_t local = IndexAt(expert_map, id);
  if (local >= -1 && local < local_experts) return local;
  Report(status, {EXPERTD_INDEX_EXPERT_MAP, id, local});
  return -1;
}

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_TENSOR_H_
