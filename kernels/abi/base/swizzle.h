// How a matrix operand lies in a GPU's shared memory: rows of 128 bytes, with 16-byte piece p
// of row r at place p ^ (r % 8). Both ldmatrix and wgmma read that without bank conflicts.

#ifndef EXPERTD_KERNELS_ABI_BASE_SWIZZLE_H_
#define EXPERTD_KERNELS_ABI_BASE_SWIZZLE_H_

#include "kernels/abi/base/support.h"

namespace expertd {

inline constexpr int kRowBytes = 128;

EXPERTD_HOST_DEVICE constexpr int SwizzledOffset(int row, int piece) {
  return row * kRowBytes + (piece ^ (row & 7)) * 16;
}

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_BASE_SWIZZLE_H_
