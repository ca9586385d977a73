#include "service/engine/id_sampler.h"

#include <algorithm>
#include <random>

#include "kernels/abi/base/support.h"
#include "kernels/ops/tensor.h"
#include "service/device/staging.h"

namespace expertd::service {

uint64_t IdSampler::Bytes(const ExpertdTensor& ids) {
  return RoundUp(ops::ElementCount(ids) * ElementBytes(ids.dtype), sizeof(int64_t));
}

void IdSampler::Reset(std::span<char> memory, uint64_t total_bytes) {
  free_ = memory;
  // Twice as sparse as would just fit, since each tensor's share is rounded up.
  stride_ = total_bytes <= memory.size() ? 1 : CeilDiv(2 * total_bytes, memory.size());
  copies_.clear();
}

void IdSampler::Copy(Stream& stream, ExpertdTensor ids) {
  thread_local std::minstd_rand random(std::random_device{}());
  const int64_t first = std::uniform_int_distribution<int64_t>(0, stride_ - 1)(random);
  if (first >= ids.shape[0]) return;
  ids = ops::Slice(ids, first, CeilDiv(ids.shape[0] - first, stride_), stride_);
  if (Bytes(ids) > free_.size()) return;
  ExpertdTensor copy = LayOutCopy(ids).view;
  copy.data = free_.data();
  if (!CopyTensor(stream, copy, ids).ok()) return;
  free_ = free_.subspan(Bytes(ids));
  copies_.push_back(copy);
}

std::vector<int64_t> IdSampler::Read() const {
  std::vector<int64_t> ids;
  for (const ExpertdTensor& copy : copies_) {
    for (int64_t token = 0; token < copy.shape[0]; ++token) {
      for (int64_t slot = 0; slot < copy.shape[1]; ++slot) {
        const int64_t at = token * copy.strides[0] + slot;
        ids.push_back(copy.dtype == EXPERTD_I64 ? static_cast<const int64_t*>(copy.data)[at]
                                                : static_cast<const int32_t*>(copy.data)[at]);
      }
    }
  }
  return ids;
}

}  // namespace expertd::service
