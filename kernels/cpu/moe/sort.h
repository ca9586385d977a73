// The stable counting sort behind every op that groups slots by expert.

#ifndef EXPERTD_KERNELS_CPU_MOE_SORT_H_
#define EXPERTD_KERNELS_CPU_MOE_SORT_H_

#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {

// Lives in scratch. Fill `bucket`, then call Sort.
struct SlotSort {
  SlotSort(BumpAllocator& allocator, int64_t max_slots, int64_t bucket_count)
      : buckets(bucket_count),
        bucket(allocator.Take<int32_t>(max_slots)),
        row(allocator.Take<int32_t>(max_slots)),
        first_row(allocator.Take<int32_t>(bucket_count + 1)) {}

  // Each bucket starts on a multiple of `block` rows.
  void Sort(int64_t slots, int64_t block = 1) const;

  int64_t buckets;
  int32_t* bucket;     // [slots] in [0, buckets), or -1 to leave the slot out
  int32_t* row;        // out [slots]: its place in the sorted order, or -1
  int32_t* first_row;  // out [buckets + 1], ending in the total
};

// The id of slot (t, k) of MoeAlignBlockSize or MoePermute. One that is out of range is
// read as -1, and reported unless the call drops such ids.
template <typename Args>
int32_t CheckedId(const Args& args, int64_t t, int64_t k) {
  const int64_t id = IndexAt(args.topk_ids, t, k);
  if (id >= -1 && id < args.num_experts) return id;
  if (!args.drop_invalid_ids) {
    Report(args.status, {EXPERTD_INDEX_TOPK_IDS, t * args.topk_ids.shape[1] + k, id});
  }
  return -1;
}

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_MOE_SORT_H_
