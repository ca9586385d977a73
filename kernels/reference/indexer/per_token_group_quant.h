// PerTokenGroupQuant on the host, to the byte.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_PER_TOKEN_GROUP_QUANT_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_PER_TOKEN_GROUP_QUANT_H_

#include "kernels/abi/ops/per_token_group_quant.h"

namespace expertd::ops {

void Reference(const ExpertdPerTokenGroupQuantArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_PER_TOKEN_GROUP_QUANT_H_
