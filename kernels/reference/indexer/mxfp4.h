// MXFP4 keys and queries, by way of a list of e2m1's numbers.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_MXFP4_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_MXFP4_H_

#include <cstdint>

#include "kernels/reference/rows.h"

namespace expertd::ops {

// Writes a byte of `values` for each 2 numbers of the row, and a byte of `scales` for each 32.
void EncodeMxfp4(const Row& row, uint8_t* values, uint8_t* scales);
Row DecodeMxfp4(const uint8_t* values, const uint8_t* scales, int64_t count);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_MXFP4_H_
