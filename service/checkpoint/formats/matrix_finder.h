// Finds a matrix's tensors under the names that each quantiser gives them, and checks their shapes.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_MATRIX_FINDER_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_MATRIX_FINDER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "service/checkpoint/formats/block_reader.h"
#include "service/checkpoint/formats/quantisation.h"
#include "service/checkpoint/formats/stored_matrix.h"

namespace expertd::service {

// How matrices of rows by columns lie in one tensor.
struct MatrixLayout {
  int64_t rows;
  int64_t columns;
  int64_t experts = 0;       // If not 0, the tensor's first dimension.
  int64_t parts = 1;         // 2 for gate and up together.
  bool interleaved = false;  // The parts' rows alternate.
  bool transposed = false;  // The tensor is [experts, columns, rows], unless it is gpt-oss's MXFP4.
};

// The parts of each expert in turn; absent views after a fault. `name` is that of the tensor if it
// is plain, from which the quantised forms derive theirs. Those must be among `schemes`.
std::vector<StoredMatrix> TakeMatrices(BlockReader& block, const Schemes& schemes,
                                       const std::string& name, const MatrixLayout& layout);

// Whether the block has matrices of that name, in any form.
bool HasMatrices(const BlockReader& block, const std::string& name);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_MATRIX_FINDER_H_
