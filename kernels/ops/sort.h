// What callers of the sort ops share with their checks, which step.h declares.

#ifndef EXPERTD_KERNELS_OPS_SORT_H_
#define EXPERTD_KERNELS_OPS_SORT_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/abi/ops/sort.h"

namespace expertd::ops {

// The least length of sorted_token_ids, and its default. Reads topk_ids, num_experts
// and block_size, and fails if one of them is bad.
absl::StatusOr<int64_t> SortedLength(const ExpertdMoeAlignBlockSizeArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_SORT_H_
