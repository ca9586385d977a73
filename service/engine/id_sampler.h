// Copies a job's expert ids from the device, for the count of tokens per expert.

#ifndef EXPERTD_SERVICE_ENGINE_ID_SAMPLER_H_
#define EXPERTD_SERVICE_ENGINE_ID_SAMPLER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "service/device/device.h"

namespace expertd::service {

// It takes all the ids if they fit its memory. Otherwise it takes every n-th token's, from a random
// one on, so that each part of a long call has the same chance.
class IdSampler {
 public:
  // What `ids`, of shape [tokens, k], takes of the memory when it is copied whole.
  static uint64_t Bytes(const ExpertdTensor& ids);

  // `memory` is pinned. `total_bytes` is the sum of Bytes over all that Copy will be given.
  void Reset(std::span<char> memory = {}, uint64_t total_bytes = 0);
  // Only enqueues.
  void Copy(Stream& stream, ExpertdTensor ids);

  // Once the stream has passed the copies.
  std::vector<int64_t> Read() const;
  // How many tokens each copied one stands for.
  int64_t stride() const { return stride_; }

 private:
  std::span<char> free_;
  int64_t stride_ = 1;
  std::vector<ExpertdTensor> copies_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_ENGINE_ID_SAMPLER_H_
