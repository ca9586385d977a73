// TopKPerRow on the host, written to be read.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_TOP_K_PER_ROW_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_TOP_K_PER_ROW_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/abi/ops/top_k_per_row.h"

namespace expertd::ops {

void Reference(const ExpertdTopKPerRowArgs& args);

// The places of the `k` that rank first, ascending, and then -1 up to `k`.
std::vector<int64_t> Winners(absl::Span<const float> window, int64_t k);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_TOP_K_PER_ROW_H_
