// The check of PerTokenGroupQuant's arguments.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_PER_TOKEN_GROUP_QUANT_H_
#define EXPERTD_KERNELS_OPS_INDEXER_PER_TOKEN_GROUP_QUANT_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/per_token_group_quant.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdPerTokenGroupQuantArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_PER_TOKEN_GROUP_QUANT_H_
