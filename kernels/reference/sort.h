// The references of the sort ops.

#ifndef EXPERTD_KERNELS_REFERENCE_SORT_H_
#define EXPERTD_KERNELS_REFERENCE_SORT_H_

#include "kernels/abi/ops/sort.h"

namespace expertd::ops {

#define EXPERTD_DECLARE(enumerator, Name, name) void Reference(const Expertd##Name##Args& args);
EXPERTD_SORT_OPS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_SORT_H_
