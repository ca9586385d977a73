// A daemon's share of each layer's experts.

#ifndef EXPERTD_SERVICE_CHECKPOINT_SHARD_H_
#define EXPERTD_SERVICE_CHECKPOINT_SHARD_H_

#include <cstdint>

namespace expertd::service {

struct Shard {
  int64_t index = 0;
  int64_t count = 1;

  int64_t Begin(int64_t experts) const { return experts * index / count; }
  int64_t End(int64_t experts) const { return experts * (index + 1) / count; }
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_SHARD_H_
