// The references of the indexer's ops, each in the source of its name.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/abi/ops/indexer.h"

namespace expertd::ops {

#define EXPERTD_DECLARE(enumerator, Name, name) void Reference(const Expertd##Name##Args& args);
EXPERTD_INDEXER_OPS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE

// The places of the `k` that rank first, ascending, and then -1 up to `k`.
std::vector<int64_t> Winners(absl::Span<const float> window, int64_t k);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_H_
