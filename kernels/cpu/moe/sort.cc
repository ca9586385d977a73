#include "kernels/cpu/moe/sort.h"

#include <algorithm>

namespace expertd::cpu {

void SlotSort::Sort(int64_t slots, int64_t block) const {
  // Count, which also ranks each slot within its bucket.
  std::fill_n(first_row, buckets + 1, 0);
  for (int64_t slot = 0; slot < slots; ++slot) {
    row[slot] = bucket[slot] < 0 ? -1 : first_row[bucket[slot]]++;
  }
  int64_t total = 0;
  for (int64_t i = 0; i <= buckets; ++i) {
    const int64_t count = first_row[i];
    first_row[i] = total;
    total += RoundUp(count, block);
  }
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (bucket[slot] >= 0) row[slot] += first_row[bucket[slot]];
  }
}

}  // namespace expertd::cpu
