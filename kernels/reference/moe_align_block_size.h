// MoeAlignBlockSize on the host, written to be read.

#ifndef EXPERTD_KERNELS_REFERENCE_MOE_ALIGN_BLOCK_SIZE_H_
#define EXPERTD_KERNELS_REFERENCE_MOE_ALIGN_BLOCK_SIZE_H_

#include "kernels/abi/ops/moe_align_block_size.h"

namespace expertd::ops {

void Reference(const ExpertdMoeAlignBlockSizeArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_MOE_ALIGN_BLOCK_SIZE_H_
