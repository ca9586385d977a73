// The check of MoeAlignBlockSize's arguments.

#ifndef EXPERTD_KERNELS_OPS_MOE_MOE_ALIGN_BLOCK_SIZE_H_
#define EXPERTD_KERNELS_OPS_MOE_MOE_ALIGN_BLOCK_SIZE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/abi/ops/moe_align_block_size.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdMoeAlignBlockSizeArgs& args);

// The least length of sorted_token_ids, and its default. Reads topk_ids, num_experts
// and block_size, and fails if one of them is bad.
absl::StatusOr<int64_t> SortedLength(const ExpertdMoeAlignBlockSizeArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_MOE_MOE_ALIGN_BLOCK_SIZE_H_
