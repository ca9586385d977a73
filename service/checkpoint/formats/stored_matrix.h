// An expert's matrix as a checkpoint stores it, plain or quantised.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_STORED_MATRIX_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_STORED_MATRIX_H_

#include <cstdint>
#include <string>
#include <vector>

#include "service/checkpoint/formats/block_reader.h"
#include "service/checkpoint/formats/quantisation.h"

namespace expertd::service {

// Views into the files, at any alignment.
struct StoredMatrix {
  std::string name;  // Of the tensor that holds the values.
  Encoding encoding;
  ExpertdTensor values;  // [rows, columns] float or e4m3fn, or [rows, columns / 2] u8
  ExpertdTensor scales;  // [groups of rows, groups of columns] float, or u8 exponents
  ExpertdTensor zeros;   // [rows / 8, groups of columns] i32: row 8i + j is in nibble j of word i

  int64_t rows() const { return values.shape[0]; }
  int64_t columns() const { return values.shape[1] * encoding.traits().values_per_element(); }
};

// How matrices of rows by columns lie in one tensor.
struct MatrixLayout {
  int64_t rows;
  int64_t columns;
  int64_t experts = 0;       // If not 0, the tensor's first dimension.
  int64_t parts = 1;         // 2 for gate and up together.
  bool interleaved = false;  // The parts' rows alternate.
  bool transposed = false;   // The tensor is [experts, columns, rows], unless it is MXFP4.
};

// The parts of each expert in turn; absent views after a fault. `name` is that of the tensor if it
// is plain, from which the quantised forms derive theirs. Those must be among `schemes`.
std::vector<StoredMatrix> TakeMatrices(BlockReader& block, const std::vector<Scheme>& schemes,
                                       const std::string& name, const MatrixLayout& layout);

// Whether the block has matrices of that name, in any form.
bool HasMatrices(const BlockReader& block, const std::string& name);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_STORED_MATRIX_H_
