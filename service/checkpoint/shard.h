// A daemon's share of each layer's experts.

#ifndef EXPERTD_SERVICE_CHECKPOINT_SHARD_H_
#define EXPERTD_SERVICE_CHECKPOINT_SHARD_H_

#include <cstdint>

namespace expertd::service {

// Experts first, first + 1, ... of a layer's.
struct ExpertRange {
  int64_t first = 0;
  int64_t count = 0;

  bool operator==(const ExpertRange&) const = default;
};

struct Shard {
  int64_t index = 0;
  int64_t count = 1;

  ExpertRange Of(int64_t experts) const {
    const int64_t first = experts * index / count;
    return {first, experts * (index + 1) / count - first};
  }
  // One of so many even parts of it. Together they have just its experts.
  Shard Part(int64_t part, int64_t parts) const { return {index * parts + part, count * parts}; }
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_SHARD_H_
