// The check of TopKPerRow's arguments.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_TOP_K_PER_ROW_H_
#define EXPERTD_KERNELS_OPS_INDEXER_TOP_K_PER_ROW_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/top_k_per_row.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdTopKPerRowArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_TOP_K_PER_ROW_H_
