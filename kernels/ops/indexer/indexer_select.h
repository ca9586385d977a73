// The check of IndexerSelect's arguments.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_INDEXER_SELECT_H_
#define EXPERTD_KERNELS_OPS_INDEXER_INDEXER_SELECT_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/indexer_select.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdIndexerSelectArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_INDEXER_SELECT_H_
