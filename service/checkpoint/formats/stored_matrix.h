// A matrix as a checkpoint stores it, plain or quantised.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FORMATS_STORED_MATRIX_H_
#define EXPERTD_SERVICE_CHECKPOINT_FORMATS_STORED_MATRIX_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/abi/base/types.h"
#include "service/checkpoint/formats/quantisation.h"

namespace expertd::service {

// Views into the files, with any strides and at any alignment. An i32 is a word of 4-bit or 8-bit
// fields, the first in its lowest bits; each field has 8 or 128 added, and so is unsigned.
struct StoredMatrix {
  std::string name;  // Of the tensor that holds the values.
  int64_t rows = 0;
  int64_t columns = 0;
  Encoding encoding;
  Packing packing = Packing::kOther;

  // [rows, columns] floats or bytes, [rows, columns / 2] u8, or [rows, columns / fields] i32.
  // AWQ's are [rows / 8, columns] i32.
  ExpertdTensor values = {};

  // Where gate and up lie in one tensor, scales and zero points are those of both: row r of this
  // matrix is their row first_row + r * row_step.
  ExpertdTensor scales = {};  // [groups of rows, groups of columns] floats, e4m3fn or u8 exponents
  ExpertdTensor zeros = {};   // [rows / fields, groups of columns] i32
  int64_t first_row = 0;
  int64_t row_step = 1;

  ExpertdTensor global_scale = {};  // [1] float
  bool global_scale_divides = false;

  ExpertdTensor column_groups = {};  // [columns] i32 or i64: the checkpoint's g_idx, if it has one.
  bool reordered = false;            // Whether a group's columns lie apart.
};

// The columns of the first group, then those of the second, and so on; empty if they lie so
// already. Fails unless each group has as many as the encoding gives it.
absl::StatusOr<std::vector<int64_t>> ColumnOrder(const StoredMatrix& matrix);

// Element i of a dense i32 or i64 vector at any alignment.
int64_t IntegerAt(const ExpertdTensor& vector, int64_t i);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FORMATS_STORED_MATRIX_H_
